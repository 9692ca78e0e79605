"""What met chose or estimated about a deployment's memory, layout and device."""

from collections.abc import Iterator

from met.circuit import ops
from met.engines.settings import format_setting
from met.findings import Finding
from met.formats import parse_format
from met.hardware.device import ASSUMED_NETWORK_GB_PER_S, ASSUMED_PCIE_GB_PER_S
from met.planner.deployment import Deployment
from met.planner.loading import unread_overrides
from met.planner.planner import Planner


def assumptions(planner: Planner, deployment: Deployment) -> tuple[Finding, ...]:
    return (*_memory(planner, deployment), *_layout(deployment), *_device(deployment))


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
    elif not settings.max_model_len and length == model.unstretched_tokens < model.max_tokens:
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
    nodes = deployment.circuit.nodes()
    if layout.tp > deployment.settings.dcp == 1:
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
