"""What an engine would refuse in a deployment, and every assumption that met makes about it."""

from collections.abc import Iterable, Iterator

from met.circuit import ops
from met.engines.settings import AUTO_LEN, SETTINGS, format_setting
from met.findings import Finding, Level, gravest_first
from met.formats import parse_format
from met.hardware.device import ASSUMED_NETWORK_GB_PER_S, ASSUMED_PCIE_GB_PER_S
from met.planner.deployment import Deployment
from met.planner.loading import unread_overrides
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
            *_memory(planner, deployment),
            *_layout(deployment),
            *_device(deployment),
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
    if limits.max_model_len > most_tokens and deployment.settings.allow_long_max_model_len:
        yield Finding(
            "context_beyond_positions",
            "assumed",
            f"It starts, but the model's positions end at {most_tokens:,} tokens "
            "(max_position_embeddings), and a longer request can crash it or read nonsense.",
            f"Stretch RoPE with --hf-overrides, or set {flag('max_model_len')} to {most_tokens}.",
            setting="max_model_len",
        )
    elif limits.max_model_len > most_tokens:
        known = "context_beyond_model" in refuses
        outcome = stops if known else f"{catalog.engine} may not start"
        yield Finding(
            "context_beyond_model",
            "refused" if known else "unknown",
            f"{outcome}: {flag('max_model_len')} "
            f"({limits.max_model_len:,}) is beyond the model's {most_tokens:,} tokens.",
            f"Set {flag('max_model_len')} to {most_tokens} or less, or change the RoPE scaling.",
            setting="max_model_len",
        )
    if seqs > limits.max_num_batched_tokens and "seqs_above_batched_tokens" in refuses:
        yield Finding(
            "seqs_above_batched_tokens",
            "refused",
            f"{stops}: {flag('max_num_seqs')} ({seqs:,}) is above "
            f"{flag('max_num_batched_tokens')} ({limits.max_num_batched_tokens:,}).",
            f"Set {flag('max_num_batched_tokens')} to {seqs} or more.",
            setting="max_num_seqs",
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
            budget = f"{memory.limits.utilization:g} of {_gib(deployment.device.memory_bytes)}"
            cause = f"{used} leave no room for a cache in a fraction {budget}"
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
            flag = catalog.launch.flag(name)
            text = f"met does not model {flag}, which may change whether {catalog.engine} starts."
            fix = "Check the launch on a GPU."
            yield Finding("flag_not_modelled", "unknown", text, fix, setting=name)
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


def _memory(planner: Planner, deployment: Deployment) -> Iterator[Finding]:
    circuit, settings, memory = deployment.circuit, deployment.settings, deployment.memory
    model, length, catalog = circuit.model, memory.limits.max_model_len, deployment.catalog
    if settings.dtype == "auto" and model.dtype != planner.model.dtype:
        overflow = " and the model overflows fp16" if model.overflows_fp16 else ""
        text = f"This device has no bf16{overflow}, so {catalog.engine} runs the model in"
        yield Finding("dtype_changed", "info", f"{text} {model.dtype}.")
    if keys := ", ".join(unread_overrides(settings)):
        text = f"met does not model these keys of --hf-overrides: {keys}."
        fix = "Put them in a copy of the config.json, and check that."
        yield Finding("flag_not_modelled", "unknown", text, fix, setting="hf_overrides")
    if model.towers and not settings.skip_mm_profiling:
        yield Finding(
            "encoder_run_assumed",
            "assumed",
            "The engine also runs the encoder on its largest inputs as it starts, which met can "
            "size only roughly, if at all. --language-model-only saves that and its weights.",
            brief="running the encoder adds little memory",
        )
    if settings.kv_dtype == "auto" and parse_format(circuit.kv_format).quantised:
        asker = "the checkpoint or recipe" if model.kv_format else catalog.engine
        text = f"The cache is {circuit.kv_format} because {asker} asks for it."
        yield Finding("cache_follows_checkpoint", "info", text)
    asked = settings.max_model_len or model.max_tokens
    if catalog.server.shrinks_context and length < asked:
        text = f"The pool is shorter than the context, so requests are cut to {length:,} tokens."
        yield Finding("context_shrunk", "assumed", text, brief=f"requests end at {length:,} tokens")
    elif settings.max_model_len is None and length < model.max_tokens:
        yield Finding(
            "longrope_starts_short",
            "info",
            f"{catalog.engine} serves a LongRoPE model at {length:,} tokens unless "
            f"--max-model-len asks for more; it takes up to {model.max_tokens:,}.",
        )
    error = f"{planner.overhead.worst_error_gib:.1f} GiB"
    yield Finding(
        "overhead_estimated",
        "assumed",
        f"Overhead is an estimate from the circuit, off by up to {error} on left-out models.",
        brief=f"overhead is within {error} of its estimate",
    )
    if model.draft and settings.draft_tokens:
        text = "The MTP head and its cache are counted, as speculation loads them."
        yield Finding("draft_head_counted", "info", text, brief="the MTP head is loaded")
    if deployment.drafter.bytes and not deployment.drafter.model:
        yield Finding(
            "drafter_assumed",
            "assumed",
            f"met cannot read the drafter {settings.draft_model}, so it is counted as one dense "
            "layer with a head, and taken to suit its target.",
            setting="draft_model",
        )
    if requests := memory.fullest.pool.most_requests:
        text = f"The pool of recurrent states lets at most {requests:,} requests run at once."
        yield Finding("states_cap_requests", "info", text)
    if catalog.server.cache_policy == "fixed_pools":
        text = "The memory that CUDA holds before the weights load is taken to be as in vLLM."
        yield Finding("overhead_borrowed", "assumed", text)
    elif not catalog.server.own_overhead:
        text = "Overhead and cache paging follow vLLM's; only the budget rule is this engine's."
        yield Finding("overhead_borrowed", "assumed", text, brief="cache paging is as in vLLM")
    if any(group.cache.ratio > 1 for group in memory.fullest.pool.groups):
        text = "The padding that the engine adds to a compressed cache is counted only roughly."
        yield Finding("cache_padding_uncounted", "assumed", text)
    if circuit.layout.wide_experts:
        text = "Tokens are taken to reach their experts by an all-to-all, with the load balanced."
        fix = "In vLLM, add --all2all-backend deepep_low_latency --enable-eplb."
        yield Finding("all_to_all_assumed", "assumed", text, fix)
    if circuit.layout.dp > 1 and circuit.layout.moe_tp * circuit.layout.moe_ep > 1:
        text = "Buffers for moving tokens between data-parallel ranks may take several GiB more."
        yield Finding("dispatch_buffers_uncounted", "assumed", text)


def _layout(deployment: Deployment) -> Iterator[Finding]:
    layout, device = deployment.circuit.layout, deployment.device
    offloads = deployment.settings.offload_gib > 0
    nodes = [node for block in deployment.circuit.running() for node in block.nodes]
    if layout.tp > 1:
        if any(isinstance(node.op, ops.AttendLatent | ops.AttendCompressed) for node in nodes):
            text = "The latent cache is whole on every tensor-parallel GPU."
            yield Finding("latent_cache_copied", "info", text)
        keys = [weight for node in nodes for weight in node.weights if ".k_proj." in weight.name]
        if (copies := max((weight.copies for weight in keys), default=0)) > 1:
            text = f"There are fewer KV heads than GPUs, so each is held by {copies} of them."
            yield Finding("kv_heads_copied", "info", text)
    if layout.gpus > device.gpus_per_node:
        rate = device.network_gb_per_s or f"an assumed {ASSUMED_NETWORK_GB_PER_S:g}"
        yield Finding(
            "spans_nodes",
            "assumed",
            f"This layout spans nodes ({layout.gpus} GPUs, {device.gpus_per_node} a node); traffic "
            f"between them uses the network, at {format_setting(rate)} GB/s for each GPU.",
        )
    elif layout.gpus > 1 and device.link_gpus and layout.tp * layout.dp <= device.link_gpus:
        text = "The GPUs are taken to be joined by the optional NVLink bridge."
        yield Finding("bridge_assumed", "assumed", text)
    uses_pcie = offloads or (layout.gpus > 1 and not device.link_gb_per_s)
    if uses_pcie and not device.pcie_gb_per_s and device.gpus_per_node > 1:
        text = f"The registry gives no PCIe rate; {ASSUMED_PCIE_GB_PER_S:g} GB/s is assumed."
        yield Finding("pcie_rate_assumed", "assumed", text)
    if offloads and device.shared_memory:
        text = "The CPU shares this memory, so offloading frees none of it in truth."
        yield Finding("offload_frees_nothing", "assumed", text)


def _device(deployment: Deployment) -> Iterator[Finding]:
    device, built_for = deployment.device, deployment.catalog.device_class
    if built_for.arch != device.arch:
        yield Finding(
            "device_contradicts_class",
            "unknown",
            f"{device.id} says it is {device.arch}, but its class {built_for.id} builds "
            f"{built_for.arch}. The kernels follow the class.",
            "Run `met kernels check`.",
        )
    used = ("memory_mib", "dram_gb_per_s", "peak_tflops")
    if doubted := ", ".join(field for field in device.unverified if field.startswith(used)):
        text = f"Unverified figures of {device.id} are used: {doubted}."
        yield Finding("device_unverified", "assumed", text, brief=f"unverified {doubted}")
    if "memory_mib" in device.derived:
        text = f"The memory that a process sees on {device.id} is derived, not observed."
        yield Finding("memory_derived", "assumed", text, brief="the device's memory is derived")
    if device.note:
        yield Finding("device_note", "info", f"{device.id}: {device.note}")
