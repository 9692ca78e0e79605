"""The flags that describe a load and its pools, checked and turned into records."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.checkpoint.model import Model
from met.cost.conformal import DEFAULT_ALPHA
from met.engines.settings import (
    MAX_GPUS,
    SETTINGS,
    Settings,
    check_range,
    parse_count,
    parse_setting,
)
from met.errors import MetError, suggest
from met.findings import Finding
from met.serving.images import image_finding, with_images
from met.serving.load import MAX_CONCURRENCY, Load, Router
from met.workspace import Subject

_LENGTH_FLAGS = ("input_tokens", "output_tokens", "prefix_tokens", "equal_lengths", "images")


class LoadFlags(Struct, frozen=True, kw_only=True):
    """A load as the user gave it. Each field is the flag of the same name."""

    traffic: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    concurrency: int | None = None
    rate: float | None = None
    speedup: float | None = None
    burstiness: float | None = None
    num_requests: int | None = None
    prefix_tokens: int = 0
    prefix_groups: int = 1
    equal_lengths: bool = False
    images: int | None = None
    image_size: str | None = None
    acceptance: float | None = None
    replicas: int = 1
    router: Router = "round-robin"
    seed: int = 0
    alpha: float = DEFAULT_ALPHA

    def load(self, subject: Subject) -> tuple[Load, tuple[Finding, ...]]:
        """The load, and what reading its trace or counting its images found."""
        self._check()
        given: dict[str, Any] = asdict(self) | {
            "acceptance": acceptance_of(subject.settings, self.acceptance)
        }
        given = {name: value for name, value in given.items() if value is not None}
        for name in ("speedup", "images", "image_size"):  # The model gives images their tokens.
            given.pop(name, None)
        if self.traffic is None:
            # The benchmark that has several prefixes cannot vary the lengths.
            given["equal_lengths"] = self.equal_lengths or self.prefix_groups > 1
            if not self.images:
                return Load(**given), ()
            model = subject.workspace.model(subject.checkpoint, subject.settings, subject.revision)
            load = with_images(Load(**given), model, self.images, self.image_size or "")
            return load, (image_finding(model, subject.settings, load),)
        from met.serving.traces import read_trace

        traffic, findings = read_trace(Path(given.pop("traffic")))
        if self.concurrency:
            traffic = replace(traffic, arrivals_s=())
        load = Load.of_traffic(traffic, **given)
        recorded = load.traffic and load.traffic.requests_per_s
        if not (traffic.arrivals_s or self.rate or self.concurrency):
            fix = "say how they arrive, with --rate or --concurrency"
            raise MetError("has lengths but no times", file=self.traffic, fix=fix)
        if recorded and self.burstiness is not None:
            fix = "leave it out, as the trace's own times are used"
            raise MetError("does not go with a trace that has times", field="--burstiness", fix=fix)
        return replace(
            load, rate=self.speedup * recorded
        ) if self.speedup and recorded else load, findings

    def _check(self) -> None:
        check_range("--concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_range("--speedup", self.speedup, 0.001, 10_000)
        check_range("--images", self.images, 1, 10_000)
        if self.images and self.prefix_groups > 1:
            raise MetError("does not go with --images", field="--prefix-groups", fix="leave it out")
        paces = [
            name for name in ("concurrency", "rate", "speedup") if getattr(self, name) is not None
        ]
        if len(paces) > 1:
            raise MetError(
                f"does not go with --{paces[0]}", field=f"--{paces[1]}", fix="give one of them"
            )
        if self.traffic is not None:
            for name in filter(lambda name: getattr(self, name), _LENGTH_FLAGS):
                fix = "leave it out, as the trace has each request's lengths"
                raise MetError("does not go with --traffic", field=_flag(name), fix=fix)
        elif self.input_tokens is None or self.output_tokens is None or not paces:
            missing = [name for name in _LENGTH_FLAGS[:2] if getattr(self, name) is None]
            fix = (
                "give --traffic, or --input-tokens and --output-tokens with --rate or --concurrency"
            )
            raise MetError("is missing", field=_flag([*missing, "concurrency"][0]), fix=fix)
        needs = {"burstiness": "rate", "speedup": "traffic"}
        needs |= {"images": "image_size", "image_size": "images"}
        needs |= {"prefix_groups": "prefix_tokens"} if self.prefix_groups > 1 else {}
        for name, needed in needs.items():
            if getattr(self, name) is not None and not getattr(self, needed):
                raise MetError(
                    f"needs {_flag(needed)}", field=_flag(name), fix="give both, or neither"
                )


class PoolFlags(Struct, frozen=True):
    """One of a service's separate pools."""

    workers: int
    settings: Settings


def pools_of(
    settings: Settings, prefill: str | None, decode: str | None
) -> tuple[PoolFlags, PoolFlags | None]:
    """The pool that decodes, and the one that prefills if that is separate."""
    if prefill is None and decode is None:
        return PoolFlags(1, settings), None
    if prefill is None or decode is None:
        fix = "give both, such as --prefill workers=1,tp=2 --decode workers=2,tp=4"
        field = "--prefill" if decode is None else "--decode"
        raise MetError("--prefill and --decode go together", field=field, fix=fix)
    return _pool(settings, "--decode", decode), _pool(settings, "--prefill", prefill)


def _pool(settings: Settings, flag: str, text: str) -> PoolFlags:
    """`workers=2,tp=4,ep=4`, or any other setting, over the flags that both pools share."""
    names = ["workers", "ep", *(name for name, one in SETTINGS.items() if one.declared.for_engine)]
    values: dict[str, Any] = {}
    try:
        for part in text.split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            if (name := name.lower().replace("-", "_")) not in names or name in values:
                fix = (
                    "give each once"
                    if name in values
                    else suggest(name, names, "write it as workers=2,tp=4,dp=1,ep=4")
                )
                raise MetError(f"cannot take {name[:40]!r}", fix=fix)
            values[name] = parse_setting(name, value) if name in SETTINGS else parse_count(value)
        workers, ep = values.pop("workers", 1), values.pop("ep", None)
        check_range("workers", workers, 1, MAX_GPUS)
        values |= {} if ep is None else {"expert_parallel": ep > 1}
        settings = Settings(**(settings.changed() | values), sources=settings.sources)
    except ValueError as error:
        raise MetError(f"{name}: {error}", field=flag, fix="write it as workers=2,tp=4") from None
    except MetError as error:
        raise error.at(field=" ".join(filter(None, (flag, error.field)))) from None
    if ep not in (None, 1, gpus := settings.tp * settings.dp):
        fix = f"give ep=1, or ep={gpus} to spread the experts over all of a worker's GPUs"
        raise MetError(f"ep is {ep}, and tp x dp is {gpus}", field=flag, fix=fix)
    return PoolFlags(workers, settings)


def acceptance_of(settings: Settings, acceptance: float | None) -> float:
    """No acceptance is assumed for the user, as it decides what speculation gains."""
    if bool(settings.draft_tokens) != (acceptance is not None):
        raise MetError(
            "--draft-tokens and --acceptance go together",
            field="--acceptance" if acceptance is not None else "--draft-tokens",
            fix="give both, such as --draft-tokens 2 --acceptance 0.7, or neither",
        )
    return acceptance or 0.0


def settings_for(settings: Settings, load: Load, model: Model) -> Settings:
    """A server for this load. Unless a context was given, it covers the longest request."""
    least_tokens = 0 if load.traffic else load.tokens
    if 0 < (settings.max_model_len or 0) < least_tokens:
        raise MetError(
            f"is {settings.max_model_len:,}, and a request has {load.tokens:,} tokens",
            field="--max-model-len",
            fix="raise it, or shorten --input-tokens or --output-tokens",
        )
    covering_tokens = max(min(load.longest_tokens, model.max_tokens), least_tokens)
    return replace(settings, max_model_len=settings.max_model_len or covering_tokens)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
