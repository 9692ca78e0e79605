"""What an engine would refuse in a deployment, and what met cannot tell."""

from collections.abc import Iterable, Iterator

from met.engines.settings import AUTO_LEN, SETTINGS
from met.findings import Finding, Level, gravest_first, not_modelled
from met.planner.assumptions import assumptions
from met.planner.deployment import Deployment
from met.planner.plan import Plan
from met.planner.planner import Planner
from met.planner.refusals import refusals_of
from met.planner.release_checks import release_findings

# These refusals make a report's `fits` false. Every other one makes its `runs` false.
_MEMORY_REFUSALS = ("no_room", "no_room_for_workspace", "too_few_state_blocks")


def check(planner: Planner, deployment: Deployment, *plans: Plan) -> tuple[Finding, ...]:
    """Every finding about a deployment and some of its steps, for every command's verdict."""
    return gravest_first(
        (
            *(finding for plan in plans for finding in _kernels(plan)),
            *_room(planner, deployment),
            *_outside_pools(deployment),
            *limit_findings(deployment),
            *_engine(deployment),
            *model_findings(planner),
            *assumptions(planner, deployment),
        )
    )


def runs_and_fits(findings: Iterable[Finding]) -> tuple[bool, bool]:
    refused = {finding.code for finding in findings if finding.level == "refused"}
    return refused <= set(_MEMORY_REFUSALS), refused.isdisjoint(_MEMORY_REFUSALS)


def limit_findings(deployment: Deployment) -> Iterator[Finding]:
    """Where a server's limits contradict the model, the cache or each other."""
    catalog, limits = deployment.catalog, deployment.memory.limits
    refuses, flag = catalog.server.refuses, catalog.launch.flag
    most_tokens, seqs = deployment.circuit.model.max_tokens, limits.max_num_seqs
    stops = f"{catalog.engine} will not start"
    yield from (finding for finding, _ in refusals_of(deployment))
    # The engine may lower the context later, but it checks the one that was asked for.
    tokens = max(limits.max_model_len, deployment.settings.max_model_len or 0)
    if tokens > most_tokens and deployment.settings.allow_long_max_model_len:
        yield Finding(
            "context_beyond_positions",
            "assumed",
            f"It starts, but the model's positions end at {most_tokens:,} tokens "
            "(max_position_embeddings), and a longer request can crash it or read nonsense.",
            f"Stretch RoPE with --hf-overrides, or set {flag('max_model_len')} to {most_tokens}.",
            setting="max_model_len",
        )
    elif tokens > most_tokens:
        known = "context_beyond_model" in refuses
        outcome = stops if known else f"{catalog.engine} may not start"
        yield Finding(
            "context_beyond_model",
            "refused" if known else "unknown",
            f"{outcome}: {flag('max_model_len')} "
            f"({tokens:,}) is beyond the model's {most_tokens:,} tokens.",
            f"Set {flag('max_model_len')} to {most_tokens} or less, or change the RoPE scaling.",
            setting="max_model_len",
        )
    if blocks := deployment.seqs_cap:
        yield Finding(
            "too_few_state_blocks",
            "refused",
            f"{stops}: it captures graphs for {seqs:,} sequences, and the cache has only "
            f"{blocks:,} blocks for their recurrent (Mamba) states.",
            f"Set {flag('max_num_seqs')} to {blocks} or less.",
            setting="max_num_seqs",
        )


def _kernels(plan: Plan) -> Iterator[Finding]:
    for choice in (site.choice for site in plan.sites):
        if choice.kernel is None and choice.guessed:
            text = f"It may not run: {choice.why}."
            yield Finding("kernel_unknown", "unknown", text, "Check the launch on a GPU.")
        elif choice.kernel is None:
            yield Finding("no_kernel", "refused", f"It does not run: {choice.why}.")
        elif choice.guessed:
            text = f"The choice of {choice.kernel} is a guess: its rule was not confirmed."
            yield Finding("kernel_guessed", "assumed", text)


def _room(planner: Planner, deployment: Deployment) -> Iterator[Finding]:
    memory, settings = deployment.memory, deployment.settings
    stage, tokens = min(memory.stages, key=lambda one: one.cache_bytes), memory.limits.max_model_len
    weights, error = _gib(stage.weights_bytes), _gib(planner.error_bytes(deployment))
    if not memory.fits:
        overhead = _gib(memory.activation_bytes + memory.non_torch_bytes + stage.graph_bytes)
        used = f"the weights ({weights}) and overhead ({overhead})"
        if (left_bytes := memory.left_bytes or 0) < 0:
            over = _gib(-left_bytes)
            cause = f"{used} and a cache of {_gib(stage.cache_bytes)} are {over} too much"
        elif stage.cache_bytes > 0:
            needs = f"one request of {tokens:,} tokens needs {_gib(memory.request_bytes)} of cache"
            cause = f"{needs}, and there is {_gib(stage.cache_bytes)} beside {used}"
        else:
            budget = f"{memory.limits.utilization:.1%} of {_gib(deployment.device.memory_bytes)}"
            cause = f"{used} leave no room for a cache within {budget}"
        remedies = planner.remedies(deployment)
        fix = f"It fits with {', or '.join(remedies)}." if remedies else None
        yield Finding("no_room", "refused", f"It does not fit: {cause}.", fix)
    elif planner.is_thin(deployment):
        text = f"The fit is thin: less is to spare than the {error} by which met may be wrong."
        fix = "Leave room with a lower --max-model-len or --max-num-seqs, or test it on a GPU."
        level: Level = "unknown" if deployment.drafter.error_bytes else "assumed"
        yield Finding("thin_fit", level, text, fix)
    if settings.max_model_len == AUTO_LEN and memory.fits:
        text = f"With --max-model-len auto, the context is {tokens:,} tokens."
        yield Finding("context_fitted", "info", text, setting="max_model_len")


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"


def _outside_pools(deployment: Deployment) -> Iterator[Finding]:
    memory = deployment.memory
    stage, engine = memory.fullest, deployment.catalog.engine
    if memory.fits and deployment.catalog.server.memory_rule == "static_fraction":
        held_bytes = stage.weights_bytes + stage.cache_bytes + memory.non_torch_bytes
        free_bytes = deployment.device.memory_bytes - held_bytes
        left, flag = f"{free_bytes / 2**30:.1f} GiB", deployment.catalog.launch.flag
        fix = f"Lower {flag('gpu_memory_utilization')}"
        if memory.workspace_bytes > free_bytes:
            needs = f"AITER's attention workspace needs {memory.workspace_bytes / 2**30:.1f} GiB"
            text = f"{engine} will not start: {needs} after the pools, which leave {left}."
            fix += f", {flag('max_num_seqs')} or {flag('max_model_len')}."
            yield Finding("no_room_for_workspace", "refused", text, fix, setting="max_num_seqs")
        elif free_bytes - memory.workspace_bytes < 2**30:
            text = f"The pools leave {left} for workspaces, activations and graphs, which may fail."
            yield Finding("little_room_left", "unknown", text, f"{fix}.", "gpu_memory_utilization")


def _engine(deployment: Deployment) -> Iterator[Finding]:
    catalog, architecture = deployment.catalog, deployment.circuit.model.architecture
    if architecture in catalog.server.unlisted_architectures:
        yield Finding(
            "architecture_unlisted",
            "unknown",
            f"{catalog.engine} does not list the architecture {architecture}, and may not load it. "
            "These are the kernels that its rules would pick.",
        )
    yield from release_findings(catalog.launch, deployment.circuit.model, deployment.settings)
    for name in deployment.settings.changed():
        if SETTINGS[name].declared.for_engine and name not in catalog.server.modelled:
            yield not_modelled(catalog.launch.flag(name), catalog.engine, name)
    if not catalog.launch.command:
        text = f"{catalog.engine} has no [launch] table, so met cannot write its launch line."
        yield Finding("no_launch_line", "info", text)
        return
    for name in catalog.launch.unspelt(deployment.settings):
        yield Finding(
            "flag_not_spelt",
            "unknown",
            f"met knows no flag of {catalog.engine} for {catalog.launch.flag(name)}, so a launch "
            "line leaves it out.",
            f"Drop it, or add `{name}` to the engine's [launch.options].",
            setting=name,
        )


def model_findings(planner: Planner) -> Iterator[Finding]:
    model = planner.model
    yield from (Finding("checkpoint_note", "assumed", note) for note in model.notes)
