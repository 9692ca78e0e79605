"""One commit of a Hub repository, through huggingface_hub's cache, token and offline mode."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from met.checkpoint.hub_requests import NotOnHub, NotTheFile, request
from met.errors import MetError
from met.files import write_text

T = TypeVar("T")

SCHEMA = 1
# This is assumed. The first request waits less than others, so that a mistyped name fails soon.
CONNECT_SECONDS = 5.0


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

        def download() -> Path:
            # Asking by commit does not move the branch that other programs load offline.
            offline = not self.reachable  # Otherwise the client retries for half a minute.
            path = Path(
                hf_hub_download(self.name, file, revision=self.commit, local_files_only=offline)
            )
            if file.endswith(".json") and path.read_bytes().lstrip()[:1] in (b"<", b""):
                # Left in the cache, it would stand for the file in every program.
                for entry in (path.resolve(), path):
                    entry.unlink(missing_ok=True)
                raise NotTheFile
            return path

        return request(download, self.name, file=file, size_bytes=self.sizes.get(file, 0))

    def cached(self, file: str) -> Path | None:
        return _in_cache(self.name, file, self.commit)

    def head(self, file: str, length_bytes: int) -> bytes:
        """Read the start of a file by a range request, and never download the rest."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore

        def read() -> bytes:
            if path := self.cached(file):
                with path.open("rb") as stream:
                    return stream.read(length_bytes)
            url, data = hf_hub_url(self.name, file, revision=self.commit), bytearray()
            headers = build_hf_headers() | {"Range": f"bytes=0-{length_bytes - 1}"}
            with http_stream_backoff("GET", url, headers=headers, timeout=10) as response:
                hf_raise_for_status(response)
                is_page = "html" in response.headers.get("content-type", "")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= length_bytes:  # A mirror may ignore the range.
                        break
            if is_page or len(data) < min(length_bytes, self.sizes[file]):
                raise NotTheFile
            return bytes(data[:length_bytes])

        if not (self.reachable or self.cached(file)):
            raise NotOnHub(
                f"the Hub is unreachable, and {file} is not in its cache", fix="try again"
            )
        return request(read, self.name, file=file, size_bytes=length_bytes)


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
    ask = partial(api.model_info, name, revision=revision, timeout=CONNECT_SECONDS)
    commit = request(ask, name, revision=revision).sha or revision
    found = recall(name, f"files-{commit}", Repository)
    if found is None:
        listing = partial(api.list_repo_tree, name, revision=commit, recursive=True)
        entries: list[Any] = request(lambda: list(listing()), name, revision=revision)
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
