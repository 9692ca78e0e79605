"""Read the options of `docker run`, which Podman and nerdctl share."""

import posixpath
import re
from collections.abc import Iterable

from msgspec.structs import replace

from met.manifests.site import Site
from met.manifests.values import GAP, assignments, count, gaps
from met.manifests.variables import env_file

# Every other option takes a value.
_SWITCH = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|rmi|privileged|init|read-only|publish-all|quiet"
    r"|replace|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket"
    r"|env-host|no-hosts)"
)


def read_docker_run(words: list[str], site: Site) -> tuple[list[str] | None, list[str], Site]:
    """The entry point, the command and the container, from the words after `docker`."""
    options: list[tuple[str, str]] = []
    index = 2 if words[0] == "container" else 1
    while index < len(words) - 1:
        word, index = words[index], index + 1
        if re.match(r"-[evp][^=]", word):
            options.append((word[:2], word[2:]))
        elif word.startswith("-"):
            flag, equals, value = word.partition("=")
            if not equals and not _SWITCH.fullmatch(flag):
                value, index = words[index], index + 1
            options.append((flag, value))
        elif GAP.sub("", word) or not _options_follow(words[index:]):
            index -= 1
            break

    def given(*flags: str) -> list[str]:
        return [value for flag, value in options if flag in flags]

    environment: dict[str, str] = {}
    for path in given("--env-file"):
        environment |= env_file(site.text(path), site)
    environment |= assignments(given("-e", "--env"), site.environment)
    mounts = bind_mounts(given("-v", "--volume"))
    for mount in given("--mount"):
        parts = assignments(mount.split(","), {})
        target = parts.get("target") or parts.get("dst") or parts.get("destination")
        mounts |= bind_mounts([f"{parts.get('source') or parts.get('src')}:{target}"])
    cdi = [name.partition("=")[2] for name in given("--device") if "/gpu=" in name]
    asked = [*given("--gpus"), *([f"device={','.join(cdi)}"] if cdi else [])]
    container = replace(
        site,
        image="".join(words[index : index + 1]),
        environment=environment,
        secrets=site.secrets | site.environment,
        texts=site.mounted(mounts),
        mounts=mounts,
        versions={},
        gpus=_gpus(asked[-1]) if asked else listed(environment.get("NVIDIA_VISIBLE_DEVICES")),
    )
    entrypoints = given("--entrypoint")
    return entrypoints[-1].split() if entrypoints else None, words[index + 1 :], container


def _options_follow(words: list[str]) -> bool:
    """Whether a word that is all gap stands for options, since the image is still to come."""
    return any(re.search(r"(vllm|sglang|tensorrt)[\w/-]*:|vllm-openai", word) for word in words)


def bind_mounts(volumes: Iterable[str]) -> dict[str, str]:
    pairs = (volume.split(":")[:2] for volume in volumes if ":" in volume)
    return {posixpath.normpath(inner): posixpath.normpath(outer) for outer, inner in pairs}


def _gpus(option: str) -> int | None:
    option = option.strip("'\"")
    if devices := re.search(r"device=([^=]*)(,\w+=|$)", option):
        return listed(devices[1].strip("'\""))
    return count(option.removeprefix("count=").partition(",")[0])


def listed(devices: str | None) -> int | None:
    """How many GPUs a list of ids names. `all` names no number."""
    if not devices or devices == "all" or gaps(devices):
        return None
    return len({name.strip() for name in devices.split(",")} - {"", "-1", "none", "void"})
