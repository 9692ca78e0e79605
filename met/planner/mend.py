"""Whether a server starts, and if it does not, the nearest settings with which it does."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.circuit.layout import LayoutRefused
from met.engines.settings import MAX_TOKENS, SETTINGS, Settings
from met.errors import MetError
from met.findings import Finding, sentence, verdict_of
from met.planner.checks import check
from met.planner.deployment import Deployment
from met.planner.plan import step_of
from met.planner.planner import Planner
from met.planner.refusals import refusals_of

Changes = dict[str, Any]
_MOST_TRIALS = 60
_BY_FLAG = {setting.flag: name for name, setting in SETTINGS.items()}
_BACKENDS = {"linear_backend": "linear", "moe_backend": "moe", "attention_backend": "attention"}
_KERNEL_SETTINGS = (*_BACKENDS, "kv_dtype", "block_size", "dtype", "quantization")
_USEFUL_TOKENS = 4096


class Assessment(Struct, frozen=True):
    deployment: Deployment | None  # There is none if the engine refuses before it loads.
    findings: tuple[Finding, ...]


def assess(planner: Planner, settings: Settings) -> Assessment:
    """Every finding about a start. A layout or a value that the engine refuses is one of them.

    These are about a launch line, so their fixes spell each flag as the engine does.
    """

    def flag(match: re.Match[str]) -> str:
        return planner.catalog.launch.flag(_BY_FLAG[match[0]]) if match[0] in _BY_FLAG else match[0]

    def respelt(finding: Finding) -> Finding:
        if not finding.fix:
            return finding
        fix = finding.fix
        if finding.code == "no_room" and "--max-model-len" in fix:
            fix += " That context is the limit; a mended line leaves room for met's own error."
        return replace(finding, fix=re.sub(r"--[a-z][\w-]*", flag, fix))

    found = _assess(planner, settings)
    return replace(found, findings=tuple(map(respelt, found.findings)))


def _assess(planner: Planner, settings: Settings) -> Assessment:
    for name, op in _BACKENDS.items():
        try:
            planner.catalog.backend(op, settings.backend(op))
        except MetError as error:
            return _refused("no_such_backend", error, name)
    try:
        deployment = planner.deploy(settings)
    except LayoutRefused as error:
        return _refused("layout_refused", error, "tp")
    except MetError as error:
        if error.field not in _BY_FLAG:
            raise
        return _refused("value_refused", error, _BY_FLAG[error.field])
    plans = (deployment.plan(mode, step_of(mode, 1, 1)) for mode in ("decode", "prefill"))
    return Assessment(deployment, check(planner, deployment, *plans))


def mend(planner: Planner, settings: Settings) -> Changes | None:
    """Changes that leave no refusal, none of them needless, or None. A value of None drops a flag.

    More GPUs are the last way out of a refusal. A doubt is mended too if its entry says how.
    """
    seen = {settings}

    def search(tried: Settings) -> Settings | None:
        found = _assess(planner, tried)
        for way in _ways_out(planner, tried, found):
            if (other := replace(tried, **way)) not in seen and len(seen) < _MOST_TRIALS:
                seen.add(other)
                if mended := search(other):
                    return mended
        return None if verdict_of(found.findings) == "no" else tried

    if (mended := search(settings)) is None:
        return None
    # A step that led on to the mend may not be part of it.
    for name in ("expert_parallel", "dcp", *_KERNEL_SETTINGS):
        other = replace(mended, **{name: getattr(settings, name)})
        if other != mended and verdict_of(_assess(planner, other).findings) == "yes":
            mended = other
    values = {name: getattr(mended, name) for name in SETTINGS}
    return {
        name: None if value == SETTINGS[name].default else value
        for name, value in values.items()
        if value != getattr(settings, name)
    }


def _refused(code: str, error: MetError, setting: str) -> Assessment:
    subject = f"{error.field} " if code == "value_refused" else ""
    text = f"It will not start: {subject}{error.cause}."
    return Assessment(None, (Finding(code, "refused", text, sentence(error.fix), setting),))


def _ways_out(planner: Planner, settings: Settings, found: Assessment) -> Iterator[Changes]:
    first, deployment = found.findings[0], found.deployment
    if first.level != "refused" and deployment:
        doubts = (ways for finding, ways in refusals_of(deployment) if finding.level == "unknown")
        yield from (way for ways in doubts for way in ways)
    elif first.code == "layout_refused":
        yield {"dcp": 1}
        yield from planner.other_layouts(settings)
    elif deployment is None:
        pass
    elif first.code in ("no_room", "too_few_state_blocks"):
        ways = planner.ways_to_fit(deployment, planner.error_bytes(deployment))
        # A context too short to use comes after every other way.
        yield from sorted(
            ways, key=lambda way: way.get("max_model_len", MAX_TOKENS) < _USEFUL_TOKENS
        )
    elif first.code == "no_room_for_workspace":
        yield from ({"max_num_seqs": seqs} for seqs in (256, 32))
    elif first.code == "remote_code_untrusted":
        yield {"trust_remote_code": True}
    elif first.code == "context_beyond_model":
        yield {"max_model_len": deployment.circuit.model.max_tokens}
    elif first.code == "no_kernel":
        yield from ({name: SETTINGS[name].default} for name in _KERNEL_SETTINGS)
        if deployment.circuit.kv_format != (dtype := deployment.circuit.model.dtype):
            yield {"kv_dtype": dtype}  # The checkpoint may ask for a cache that this GPU lacks.
        yield from planner.other_layouts(settings)
    else:
        yield from dict(refusals_of(deployment)).get(first, ())
    if first.setting and first.level == "refused":
        yield {first.setting: SETTINGS[first.setting].default}
