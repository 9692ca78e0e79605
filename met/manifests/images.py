"""What a container image's name says: its engine, that engine's version, and its entry point."""

import re

from msgspec import Struct

from met.manifests.engines import ENGINES
from met.manifests.values import GAP

_REPOSITORIES = {word: name for name, engine in ENGINES.items() for word in engine["repositories"]}
# These tags count the releases of another project.
_OTHER_VERSIONS = re.compile(r"lmcache/|nvidia/(vllm|sglang)|ai-dynamo|llm-d|rhaiis|intel/|kubeai")
_OWN_IMAGES = re.compile("vllm-openai|lmsysorg/sglang|tensorrt-llm/release")
_VERSION = r"\d+\.\d+\.\d+(?:rc\d+)?(?:\.post\d+)?"


class Image(Struct, frozen=True):
    engine: str | None
    version: str | None
    entrypoint: tuple[str, ...]  # From the Dockerfile of the engine's own image.


def read_image(reference: str) -> Image:
    name = GAP.sub("?", reference).partition("@")[0].lower()
    repository, _, tag = name.rpartition(":") if re.search(":[^/]*$", name) else (name, "", "")
    engine = next((engine for word, engine in _REPOSITORIES.items() if word in repository), None)
    found = re.search(rf"vllm[_-]?v?({_VERSION})", tag)
    if not found and not _OTHER_VERSIONS.search(repository):
        found = re.match(rf"v?({_VERSION})(?![\d?])", tag)
    if found and not (_OWN_IMAGES.search(repository) or found[1].startswith("0.")):
        found = None  # A team's own image may have its own numbers.
    serves = re.search(r"vllm-openai[\w-]*$", repository)
    return Image(
        engine, found[1] if found and engine else None, ("vllm", "serve") if serves else ()
    )
