"""`met circuit estimate`: one deployment's latency and throughput, at each concurrency."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from met.checkpoint.model import Model
from met.commands.estimate import document as doc
from met.engines.settings import Settings, check_positive
from met.errors import MetError
from met.formats import Mode
from met.hardware.device import Device
from met.planner.deployment import Deployment
from met.planner.notes import deployment_notes
from met.planner.plan import step_of
from met.planner.verdicts import no_kernel_words, no_room_words
from met.serving.load import REQUESTS_PER_CLIENT, Load, Targets
from met.serving.server import ServingEstimate
from met.workspace import Workspace


def check_targets(tpot_ms: float | None, ttft_ms: float | None) -> None:
    check_positive("--tpot-ms", tpot_ms)
    check_positive("--ttft-ms", ttft_ms)


def acceptance_of(draft_tokens: int, acceptance: float | None) -> float:
    """No acceptance is assumed for the user, as it decides what speculation gains."""
    if bool(draft_tokens) != (acceptance is not None):
        raise MetError(
            "--draft-tokens and --acceptance go together",
            fix="give both, such as --draft-tokens 2 --acceptance 0.7, or neither",
        )
    return acceptance or 0.0


def settings_for(settings: Settings, load: Load) -> Settings:
    """A server for this load: as long as its requests, unless a length was given."""
    if settings.max_model_len is not None and load.tokens > settings.max_model_len:
        raise MetError(
            f"is {settings.max_model_len:,}, and a request has {load.tokens:,} tokens",
            field="--max-model-len",
            fix="raise it, or shorten --input-tokens or --output-tokens",
        )
    length = settings.max_model_len or load.tokens
    return replace(settings, max_model_len=length, draft_tokens=load.draft_tokens)


def estimate_model(
    workspace: Workspace,
    model: Model,
    device: Device,
    settings: Settings,
    loads: Sequence[Load],
    targets: Targets,
) -> doc.EstimateDocument | doc.SweepDocument:
    """The loads differ only in their concurrency."""
    check_targets(targets.tpot_ms, targets.ttft_ms)
    load = loads[0]
    deployment = workspace.deploy(model, device, settings_for(settings, load))
    server, circuit = workspace.server(deployment), deployment.circuit
    estimates = [server.estimate(each) for each in loads]
    assumed = (
        *_verdicts(workspace, deployment, load, estimates[0]),
        *_assumptions(deployment, settings, load, estimates[0]),
        *deployment_notes(deployment, workspace.overhead),
    )
    points = tuple(
        doc.Point(
            **asdict(replace(estimate, notes=tuple(dict.fromkeys((*estimate.notes, *assumed))))),
            meets_targets=(estimate.meets(targets) if targets != Targets() else None),
            check_command=check_command(deployment, each),
        )
        for each, estimate in zip(loads, estimates, strict=True)
    )
    setup = doc.Setup(
        model.checkpoint,
        model.guessed,
        device.id,
        deployment.catalog.engine,
        circuit.layout.gpus,
        circuit.layout,
        circuit.kv_format,
        deployment.memory.limits.max_model_len,
    )
    facts = doc.LoadFacts.of(load)
    if len(points) == 1:
        return doc.EstimateDocument(**asdict(points[0]), setup=setup, load=facts, targets=targets)
    notes = dict.fromkeys((*(note for each in estimates for note in each.notes), *assumed))
    return doc.SweepDocument(setup, facts, targets, points, tuple(notes))


def check_command(deployment: Deployment, load: Load) -> str:
    """The benchmark that the estimate predicts. `met cost` reads the file that it saves."""
    circuit, settings, layout = deployment.circuit, deployment.settings, deployment.circuit.layout
    model = circuit.model
    described = {
        "device": deployment.device.id,
        "engine": settings.engine,
        "tp": layout.tp,
        "pp": layout.pp > 1 and layout.pp,
        "dp": layout.dp > 1 and layout.dp,
        "moe_ep": layout.moe_ep > 1 and layout.moe_ep,
        "kv_format": circuit.kv_format,
        "max_num_seqs": settings.max_num_seqs,
        "max_num_batched_tokens": settings.max_num_batched_tokens,
        "prefix_tokens": load.prefix_tokens,
        "draft_tokens": load.draft_tokens,
        "acceptance": load.acceptance,
        "equal_lengths": int(load.equal_lengths),
    }
    words = [
        *("vllm", "bench", "serve", "--model", model.checkpoint, "--dataset-name", "random"),
        *("--random-input-len", load.prefill_tokens, "--random-output-len", load.output_tokens),
        *(("--random-prefix-len", load.prefix_tokens) if load.prefix_tokens else ()),
        *(() if load.equal_lengths else ("--random-range-ratio", 0.1)),
        *("--max-concurrency", load.concurrency),
        *("--num-prompts", REQUESTS_PER_CLIENT * load.concurrency, "--ignore-eos", "--save-result"),
        *("--metadata", *(f"{name}={value}" for name, value in described.items() if value)),
    ]
    return shlex.join(map(str, words))


def _verdicts(
    workspace: Workspace, deployment: Deployment, load: Load, estimate: ServingEstimate
) -> Iterator[str]:
    if not estimate.runs:
        steps: dict[Mode, int] = {"decode": 1, "prefill": load.prefill_tokens}
        for mode, rows in steps.items():
            sites = deployment.plan(mode, step_of(mode, rows, load.input_tokens)).sites
            yield from (no_kernel_words(site) for site in sites if not site.choice.kernel)
    if not estimate.fits:
        yield no_room_words(deployment.memory, workspace.remedies(deployment))


def _assumptions(
    deployment: Deployment, asked: Settings, load: Load, estimate: ServingEstimate
) -> Iterator[str]:
    if estimate.bound_level is not None and estimate.bound_level < 1 - load.alpha - 1e-9:
        yield (
            f"There are too few calibrated runs for a {100 * (1 - load.alpha):g}% bound; this one "
            f"holds {100 * estimate.bound_level:g}% of the time."
        )
    if asked.max_model_len is None:
        varied = "" if load.equal_lengths else " The check's longest requests need 10% more."
        yield f"--max-model-len is taken to be {load.tokens:,}, the length of a request.{varied}"
    if load.output_tokens == 1:
        yield "A reply of one token has no later tokens, so only the time to the first one counts."
    if load.prefix_tokens and deployment.memory.fullest.pool.recurrent:
        yield "The engine is taken to cache the prefix's recurrent state, which not all do."
    if load.draft_tokens and deployment.circuit.model.draft is None:
        yield "This model has no MTP head, so its drafts are taken to be free, as n-grams are."
