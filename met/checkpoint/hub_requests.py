"""Make one request of the Hub within a stated time, and turn any failure into one clear error.

huggingface_hub does the retrying. Its timeouts apply to each read, so a server that sends a byte
a second would hold it for ever. The time limit here covers a whole request, retries included.
"""

import logging
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from met.errors import MetError

T = TypeVar("T")

# Both are assumed. The wait outlasts the client's five retries, which take 23 seconds.
WAIT_SECONDS = 30.0
SLOWEST_BYTES_PER_S = 100_000
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
_ELSEWHERE = "give a folder or a pinned name"


class HubFailed(MetError):
    """A request to the Hub failed, and may work another time."""


class NotOnHub(HubFailed):
    """The Hub does not have this or will not give it, or cannot be asked about a repository."""


class NotTheFile(Exception):
    """A reply was empty, cut short or a web page."""


class _Request(threading.Thread, Generic[T]):
    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._call, self.abandoned = call, False
        self.results: list[T] = []
        self.error: BaseException = TimeoutError()  # This stands until the call ends.
        self.reply: Any = None  # The client's own errors do not always carry the last reply.

    def run(self) -> None:
        try:
            self.results.append(self._call())
        except Exception as error:  # The client's errors have no common base.
            self.error = error


def _stop_if_abandoned(_: object) -> None:
    if isinstance(thread := threading.current_thread(), _Request) and thread.abandoned:
        raise TimeoutError


def _keep_reply(reply: Any) -> None:
    if isinstance(thread := threading.current_thread(), _Request):
        thread.reply = reply


def _is_not_ours(_: logging.LogRecord) -> bool:
    return not isinstance(threading.current_thread(), _Request)


def request(
    call: Callable[[], T], name: str, *, revision: str = "", file: str = "", size_bytes: int = 0
) -> T:
    from huggingface_hub import get_session

    hooks = get_session().event_hooks
    if _keep_reply not in hooks["response"]:
        hooks["request"].append(_stop_if_abandoned)
        hooks["response"].append(_keep_reply)
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_is_not_ours)  # One error says more than a line for each retry.
    thread, seconds = _Request(call), WAIT_SECONDS + size_bytes // SLOWEST_BYTES_PER_S
    thread.start()
    thread.join(seconds)
    thread.abandoned = True
    if thread.results:
        return thread.results[0]
    raise _refusal(thread, name, revision, file) or _failure(thread, name, file, seconds)


def _refusal(request: _Request[Any], name: str, revision: str, file: str) -> MetError | None:
    """The error for an answer that asking again would not change."""
    from huggingface_hub import constants, errors

    error, status = request.error, request.reply and request.reply.status_code
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    subject = f"{name}/{file}" if file else name
    if isinstance(error, errors.GatedRepoError):
        fix = f"accept its licence at https://huggingface.co/{name}, then {_LOG_IN}"
        return MetError(f"{name} is gated, and you have no access to it", fix=fix)
    if isinstance(error, errors.DisabledRepoError):
        return MetError(f"{name} has been disabled on the Hub", fix=_ELSEWHERE)
    if isinstance(error, errors.RevisionNotFoundError):
        fix = "give --revision a branch, tag or commit of that repository"
        return MetError(f"{name} has no revision {revision!r}", fix=fix)
    if isinstance(error, errors.HFValidationError):
        return NotOnHub(f"{name!r} is not a Hub id", fix="give one like ORG/NAME")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        fix = f"check the name; if it is private, {_LOG_IN}"
        return NotOnHub(f"{subject} was not found on the Hub", fix=fix)
    if status == 401:
        return NotOnHub(f"the Hub did not accept your token for {subject} (HTTP 401)", fix=_LOG_IN)
    if status == 403:
        fix = f"check the name, and that your token and network allow it; or {_ELSEWHERE}"
        return NotOnHub(f"the Hub refused {subject} (HTTP 403)", fix=fix)
    if constants.HF_HUB_OFFLINE:
        fix = f"unset HF_HUB_OFFLINE for one run, or {_ELSEWHERE}"
        return NotOnHub(f"{subject} is not in the Hub's cache, and offline mode is on", fix=fix)
    if isinstance(error, OSError) and error.filename and error.errno:
        cause = f"the Hub's cache cannot be used ({os.strerror(error.errno)})"
        return MetError(cause, file=error.filename, fix="point HF_HOME at a writable folder")
    return None


def _failure(request: _Request[Any], name: str, file: str, seconds: float) -> MetError:
    status = request.reply.status_code if request.reply else 0
    fix = f"check the network, any proxy and HF_ENDPOINT, and try again; or {_ELSEWHERE}"
    if status == 429:
        why = "the Hub is rate-limiting you (HTTP 429)"
        fix = f"wait a few minutes, or for a higher limit {_LOG_IN}"
    elif status >= 400:
        why = f"the Hub is unreachable (it gave HTTP {status}, a server error)"
        fix = f"try again later, or {_ELSEWHERE}"
    elif isinstance(request.error, TimeoutError):
        why = f"the Hub is unreachable (the request timed out after {seconds:g} seconds)"
    elif status and "html" in request.reply.headers.get("content-type", ""):
        why = "the Hub is unreachable (a web page came back, as from a proxy or a login portal)"
    elif status and isinstance(request.error, NotTheFile | ValueError | KeyError):
        why = "the request to the Hub failed (its reply was empty, cut short or a proxy's page)"
    else:
        why = "the Hub is unreachable (the connection failed or timed out)"
    kind, subject = (HubFailed, f"{name}/{file}") if file else (NotOnHub, name)
    return kind(f"{why}, and {subject} is not in its cache", fix=fix)
