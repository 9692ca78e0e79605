"""One commit of a Hub repository, through huggingface_hub's cache, token and offline mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from met.errors import MetError
from met.files import write_text

T = TypeVar("T")

SCHEMA = 1
# Both waits are assumed. The first request waits less, so that a mistyped name fails soon.
CONNECT_SECONDS = 5.0
READ_SECONDS = 30.0


class HubFailed(MetError):
    """A request to the Hub failed."""


class NotOnHub(HubFailed):
    """The Hub has no such repository, or cannot be asked: the name may be mistyped."""


class Repository(msgspec.Struct, frozen=True):
    name: str
    commit: str
    sizes: dict[str, int]  # bytes of each file, by its path in the repository
    complete: bool = True  # false where only the files in the cache are known
    reachable: bool = True

    def label(self, file: str = "") -> str:
        """Name one of its files for an error message."""
        return f"{self.name}/{file}" if file else self.name

    def fetch(self, file: str) -> Path:
        """Return a file's path in the Hub's cache, and download it if it is not there."""
        from huggingface_hub import hf_hub_download

        # Asking by commit does not move the branch that other programs load offline.
        with _explained(self.name, file=file):
            offline = not self.reachable  # else the client retries for half a minute
            path = hf_hub_download(self.name, file, revision=self.commit, local_files_only=offline)
            return Path(path)

    def cached(self, file: str) -> Path | None:
        return _in_cache(self.name, file, self.commit)

    def head(self, file: str, length_bytes: int) -> bytes:
        """Read the start of a file by a range request, and never download the rest."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

        with _explained(self.name, file=file):
            if path := self.cached(file):
                with path.open("rb") as stream:
                    return stream.read(length_bytes)
            url = hf_hub_url(self.name, file, revision=self.commit)
            headers = build_hf_headers() | {"Range": f"bytes=0-{length_bytes - 1}"}
            data = bytearray()
            with get_session().stream(
                "GET", url, headers=headers, timeout=READ_SECONDS, follow_redirects=True
            ) as response:
                hf_raise_for_status(response)
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= length_bytes:  # a mirror may ignore the range
                        break
            return bytes(data[:length_bytes])


def open_repository(name: str, revision: str | None = None) -> Repository:
    """List a repository's files. If the Hub does not answer, the last listing stands in."""
    revision = revision or "main"
    try:
        return _list_files(name, revision)
    except NotOnHub:
        if known := recall(name, f"files-{revision}", Repository) or _snapshot(name, revision):
            return msgspec.structs.replace(known, reachable=False)
        raise


def _list_files(name: str, revision: str) -> Repository:
    from huggingface_hub import HfApi

    api = HfApi()
    with _explained(name, revision=revision):
        commit = api.model_info(name, revision=revision, timeout=CONNECT_SECONDS).sha or revision
        found = recall(name, f"files-{commit}", Repository)
        if found is None:
            entries: Any = api.list_repo_tree(name, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
            found = Repository(name, commit, dict(sorted(sizes.items())))
    for key in (commit, revision):
        remember(name, f"files-{key}", found)
    return found


def _snapshot(name: str, revision: str) -> Repository | None:
    """List the files that another program has downloaded."""
    config = _in_cache(name, "config.json", revision)
    if config is None:
        return None
    files = sorted(path for path in config.parent.iterdir() if path.is_file())
    sizes = {file.name: file.stat().st_size for file in files}
    return Repository(name, config.parent.name, sizes, complete=False)


def _in_cache(name: str, file: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        if isinstance(found := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(found)
    return None


def _asset(name: str, key: str) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    folder = Path(HF_ASSETS_CACHE, "met", name.replace("/", "--"), f"schema-{SCHEMA}")
    return folder / f"{quote(key, safe='')}.json"


def recall(name: str, key: str, record: type[T]) -> T | None:
    """Read what `remember` stored for a repository, if it is there and whole."""
    try:
        return msgspec.json.decode(_asset(name, key).read_bytes(), type=record)
    except (OSError, ValueError):
        return None


def remember(name: str, key: str, value: object) -> None:
    with suppress(MetError, OSError):  # a read-only cache only costs the next run a request
        write_text(_asset(name, key), msgspec.json.encode(value).decode())


@contextmanager
def _explained(name: str, *, revision: str = "", file: str = "") -> Iterator[None]:
    # The client's errors have no common base, and differ with the HTTP library under it.
    try:
        yield
    except Exception as error:
        raise _explain(error, name, revision, file) from None


def _explain(error: BaseException, name: str, revision: str, file: str) -> MetError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    kind, subject = (HubFailed, f"{name}/{file}") if file else (NotOnHub, name)
    log_in = "run `hf auth login`, or set HF_TOKEN"
    elsewhere = "give a folder or a pinned name"
    if isinstance(error, errors.GatedRepoError):
        fix = f"accept its licence at https://huggingface.co/{name}, then {log_in}"
        return MetError(f"{name} is gated, and you have no access to it", fix=fix)
    if isinstance(error, errors.RevisionNotFoundError):
        fix = "give --revision a branch, tag or commit of that repository"
        return MetError(f"{name} has no revision {revision!r}", fix=fix)
    if isinstance(error, errors.HFValidationError):
        return kind(f"{name!r} is not a Hub id", fix="give one like ORG/NAME")
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
        fix = f"check the name; if it is private, {log_in}"
        return kind(f"{subject} was not found on the Hub", fix=fix)
    if status == 403:
        fix = f"check the name, and that your token and network allow it; or {elsewhere}"
        return kind(f"the Hub refused {subject} (HTTP 403)", fix=fix)
    if constants.HF_HUB_OFFLINE:
        fix = f"unset HF_HUB_OFFLINE for one run, or {elsewhere}"
        return kind(f"{subject} is not in the Hub's cache, and offline mode is on", fix=fix)
    if isinstance(error, OSError) and error.filename and error.errno:
        cause = f"the Hub's cache cannot be used ({os.strerror(error.errno)})"
        return MetError(cause, file=error.filename, fix="point HF_HOME at a writable folder")
    asked = not isinstance(error, errors.LocalEntryNotFoundError)
    why = f"HTTP {status}" if status else type(error).__name__ if asked else "no answer"
    return kind(
        f"the Hub is unreachable ({why}), and {subject} is not in its cache",
        fix=f"check the network and HF_ENDPOINT and try again, or {elsewhere}",
    )
