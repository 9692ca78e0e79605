"""Start the command line. Whatever happens to the process, it ends with a documented exit code."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import Any

from met.errors import cannot_write


class _Stream(io.RawIOBase):
    """One of the process's two output streams, which no write can cut short in silence."""

    def __init__(self, descriptor: int, *, holds_data: bool) -> None:
        self._descriptor, self._holds_data, self._failed = descriptor, holds_data, False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._failed else os.write(self._descriptor, data)
        except OSError as error:
            self._failed = True
            # A reader may leave early, as `head` does, and a lost message changes no answer.
            if self._holds_data and not isinstance(error, BrokenPipeError):
                raise cannot_write("standard output", error) from None
            return len(data)


def main() -> None:
    try:
        for descriptor, name in enumerate(("stdout", "stderr"), 1):
            # The number of a closed stream may be given to the next file that is opened.
            raw = _Stream(descriptor if getattr(sys, name) else -1, holds_data=name == "stdout")
            stream = io.BufferedWriter(raw)
            setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", "\n", True))
        # Leaving by an exception lets unfinished files be removed on the way out.
        for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():
            if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
        # Python's last collection of garbage would take a tenth of a plan's time.
        atexit.register(gc.freeze)
        gc.set_threshold(100_000)  # Frequent collections would take a seventh of a search's time.
        from met.commands import app

        app.main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
