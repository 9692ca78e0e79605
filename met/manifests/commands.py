"""Follow one command, through its wrappers, shells and containers, to the server that it starts."""

import posixpath
import re
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from met.files import wrong_file
from met.findings import Finding
from met.manifests.config import config_of
from met.manifests.docker import read_docker_run
from met.manifests.images import read_image
from met.manifests.secrets import without_secrets
from met.manifests.site import Launch, Site
from met.manifests.values import GAP, gaps, opaque, shown, unset
from met.manifests.yaml_tables import TEMPLATE, template_error
from met.secrets import is_secret

MAX_ARGUMENTS = 500
MAX_LAUNCH_CHARACTERS = 65_536
_STEPS_OF_A_LAUNCH = 100
_VLLM_FLAGS = {"--model", "--tensor-parallel-size", "--max-model-len", "--gpu-memory-utilization"}
_SHELLS = ("bash", "sh", "dash", "zsh", "ash")
# These take a whole command as one word.
_SCRIPT_RUNNERS = ("ssh", "tmux", "screen", "su", "runuser", "sbatch", "pm2", "script", "flock")
# These only mention the words that follow them.
_MENTIONERS = re.compile(
    r"echo|printf|p?kill(all)?|[pe]?grep|rg|which|type|man|cat|ls|cp|mv|rm|ln|chmod|sed|awk|curl"
    r"|pip3?|git|log\w*|info|warn\w*|error|die|\w+:|INFO|DEBUG|WARNING|ERROR"
)
_NOT_A_SERVER = re.compile(r"-h|--help(=.*)?|--version|disaggregated\w*|mm_embedding_serve")
_LEFT_UNFILLED = re.compile(r"\$\{(\w+)(?::?[-=]([^}]*))?\}|\$\((\w+)\)|(?:^|(?<==))\$([A-Z_]\w*)$")


def follow_command(words: list[str], site: Site) -> None:
    """Any program may be a wrapper, so the search goes on until a word says what is run."""
    site.reading.step(len(words))
    names = [GAP.sub("", word).rpartition("/")[2].partition("@")[0] for word in words]
    if not words or _MENTIONERS.fullmatch(names[0]):
        return None
    for index, (word, name) in enumerate(zip(words, names, strict=True)):
        site.reading.step(len(words) // 1000)
        rest = words[index + 1 :]
        for program, engine in site.reading.programs.items():
            if tuple(names[index : index + len(program)]) == program:
                module = ("python", "-m") if "." in program[0] else ()
                return add_launch(engine, module + program, words[index + len(program) :], site)
        if name in ("docker", "podman", "nerdctl") and {"run", "create"} & set(rest[:2]):
            entrypoint, command, site = read_docker_run(rest, site)
            return follow_container(entrypoint, command, site)
        if name in _SHELLS or name.endswith(".sh"):
            if _follow_shell(words[index:], site):
                return None
        elif name in _SCRIPT_RUNNERS and (scripts := [one for one in rest if " " in one]):
            return follow_shell_text(scripts[-1].removeprefix("--wrap="), site)
        elif found := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL):
            site = replace(site, environment={**site.environment, found[1]: found[2]})
        elif word.startswith("docker://") or word.endswith(".sif"):
            site = replace(site, image=word.removeprefix("docker://"))
            if "run" in words[:index]:  # Apptainer's `run` uses the image's entry point.
                return follow_container(None, rest, site)
    return None


def follow_shell_text(text: str, site: Site, arguments: Sequence[str] = ()) -> None:
    from met.manifests.shell import follow_script

    follow_script(text, site, follow_command, arguments)


def _follow_shell(words: list[str], site: Site) -> bool:
    """Follow `sh -c TEXT` or a script that the deployment holds. False if it holds none."""
    for index, word in enumerate(words[:-1]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word) and not words[0].endswith(".sh"):
            rest = words[index + 1 + (words[index + 1] == "--") :] or [""]
            follow_shell_text(rest[0], site, rest[2:])
            return True
    for index, word in enumerate(words[:3]):
        is_script = word.endswith(".sh") and word not in site.scripts
        if is_script and (text := site.text(word)) is not None:
            before = len(site.reading.launches)
            inner = replace(site, scripts=(*site.scripts, word))
            follow_shell_text(text, inner, words[index + 1 :])
            return len(site.reading.launches) > before
    return False


def follow_container(entrypoint: Sequence[str] | None, command: Sequence[str], site: Site) -> None:
    """Start `site.image`. With no entry point given, the image's own is used."""
    image, before = read_image(site.image), len(site.reading.launches)
    site = replace(site, environment=site.environment | site.reading.given | _known(site))
    if entrypoint is not None:
        return follow_command([*entrypoint, *command], site)
    if command and not command[0].startswith("-"):
        words = ["vllm", *command] if image.entrypoint and command[0] == "serve" else list(command)
        # Only vLLM's own image is sure to have its entry point.
        is_twice = "vllm/vllm-openai" in site.image
        follow_command(words, _with_doubled_program(site) if is_twice else site)
    if len(site.reading.launches) > before:
        return None
    flags = {word.partition("=")[0].replace("_", "-") for word in command}
    if image.entrypoint and not (command and posixpath.basename(command[0]) in _SHELLS):
        add_launch("vllm", image.entrypoint, command, site)
    elif flags & _VLLM_FLAGS:
        may_be_vllm = image.engine == "vllm" or gaps(site.image)
        if may_be_vllm and (command[0].startswith("-") or "/" in command[0].strip("./")):
            text = f"The image {shown(site.image)} is taken to run `vllm serve`."
            found = Finding("entrypoint_assumed", "assumed", text, "Name the command in the file.")
            add_launch("vllm", ("vllm", "serve"), command, site.noting(found))
    return None


def _known(site: Site) -> dict[str, str]:
    return {name: value for name, value in site.environment.items() if not gaps(value)}


def _with_doubled_program(site: Site) -> Site:
    text = "The image already runs `vllm serve`, so it takes this command for its arguments."
    fix = "Give only the arguments, or replace the image's entry point."
    return site.noting(Finding("program_given_twice", "refused", text, fix))


def add_launch(engine: str, program: tuple[str, ...], words: Sequence[str], site: Site) -> None:
    if any(map(_NOT_A_SERVER.fullmatch, words)):
        return
    site.reading.step(_STEPS_OF_A_LAUNCH)
    if len(words) > MAX_ARGUMENTS or len(" ".join(words)) > MAX_LAUNCH_CHARACTERS:
        limits = f"{MAX_ARGUMENTS:,} arguments or {MAX_LAUNCH_CHARACTERS:,} characters"
        raise wrong_file(f"holds a launch beyond the limit of {limits}")
    for flag, word in pairwise(["", site.image, *words]):
        if TEMPLATE.search(word) and "template" not in flag + word.partition("=")[0][:30]:
            raise template_error(site.line)

    def fill(found: re.Match[str]) -> str:
        """A reference that is still here waits for a tool such as envsubst."""
        name = found[1] or found[3] or found[4]
        return site.reading.given.get(name, unset(name) if found[2] is None else found[2])

    # A page writes `...` for the flags that it leaves out.
    arguments = [
        opaque("FLAGS") if word == "..." else _LEFT_UNFILLED.sub(fill, word) for word in words
    ]
    image, known = read_image(site.image), site.environment
    environment = {
        name: opaque(name) if is_secret(name) else without_secrets([value], {})[0]
        for name, value in known.items()
    }
    version = image.version if image.engine == engine else None
    site.reading.launches.append(
        Launch(
            site=replace(site, environment=environment),
            engine=engine,
            version=site.versions.get(engine, version),
            program=program,
            arguments=tuple(without_secrets(arguments, site.secrets | known)),
            config=config_of(arguments, site),
        )
    )
