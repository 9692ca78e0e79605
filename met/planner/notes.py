"""Every assumption that a deployment makes for the user, in words."""

from collections.abc import Iterator

from met.circuit import ops
from met.formats import parse_format
from met.hardware.device import ASSUMED_NETWORK_GB_PER_S, ASSUMED_PCIE_GB_PER_S
from met.planner.deployment import Deployment
from met.planner.overhead import OverheadFit


def deployment_notes(deployment: Deployment, overhead: OverheadFit) -> list[str]:
    return [
        *engine_notes(deployment),
        *deployment.circuit.model.notes,
        *_memory(deployment, overhead),
        *_layout(deployment),
        *device_notes(deployment),
    ]


def engine_notes(deployment: Deployment) -> Iterator[str]:
    catalog, architecture = deployment.catalog, deployment.circuit.model.architecture
    if architecture in catalog.server.unlisted_architectures:
        yield (
            f"{catalog.engine} does not list the architecture {architecture}, and may not load it. "
            "These are the kernels that its rules would pick."
        )


def _memory(deployment: Deployment, overhead: OverheadFit) -> Iterator[str]:
    circuit, settings, memory = deployment.circuit, deployment.settings, deployment.memory
    model, limits = circuit.model, memory.limits
    if settings.kv_dtype == "auto" and parse_format(circuit.kv_format).quantised:
        yield f"The cache is {circuit.kv_format} because the checkpoint or recipe asks for it."
    if limits.max_model_len > model.max_tokens:
        yield (
            f"--max-model-len is beyond the model's {model.max_tokens:,} tokens; vLLM refuses "
            "that unless its RoPE scaling is overridden."
        )
    if settings.max_model_len is None and limits.max_model_len < model.max_tokens:
        yield (
            f"vLLM serves a LongRoPE model at {limits.max_model_len:,} tokens unless "
            f"--max-model-len asks for more; it takes up to {model.max_tokens:,}."
        )
    if limits.max_num_seqs > limits.max_num_batched_tokens:
        yield "vLLM refuses a --max-num-seqs above --max-num-batched-tokens; raise the second."
    if slots := memory.seqs_cap:
        yield (
            f"Start it with --max-num-seqs {slots} or less: the cache has that many state blocks, "
            f"and vLLM refuses {limits.max_num_seqs} when it captures graphs."
        )
    yield (
        f"Overhead is an estimate from the circuit, off by up to {overhead.worst_error_gib:.1f} "
        "GiB on left-out models. LoRA slots and a separate draft model are not counted."
    )
    if model.draft and settings.draft_tokens:
        yield "The MTP head and its cache are counted, as speculation loads them."
    if deployment.catalog.timings != "vllm":
        yield "Overhead and cache paging follow vLLM's; only the budget rule is this engine's."
    if any(group.cache.ratio > 1 for group in memory.fullest.pool.groups):
        yield "The compressed cache is counted without the padding that the engine adds to it."
    if circuit.layout.dp > 1 and circuit.layout.moe_tp * circuit.layout.moe_ep > 1:
        yield "Buffers for moving tokens between data-parallel ranks may take several GiB more."


def _layout(deployment: Deployment) -> Iterator[str]:
    circuit, device = deployment.circuit, deployment.device
    layout = circuit.layout
    nodes = [node for block in circuit.running() for node in block.nodes]
    if layout.tp > 1:
        if any(isinstance(node.op, ops.AttendLatent | ops.AttendCompressed) for node in nodes):
            yield "The latent cache is whole on every tensor-parallel GPU."
        keys = [each for node in nodes for each in node.weights if ".k_proj." in each.name]
        if (copies := max((each.copies for each in keys), default=0)) > 1:
            yield f"There are fewer KV heads than GPUs, so each is held by {copies} of them."
    if layout.gpus > device.gpus_per_node:
        rate = device.network_gb_per_s or ASSUMED_NETWORK_GB_PER_S
        yield (
            f"This layout spans nodes ({layout.gpus} GPUs, {device.gpus_per_node} a node); traffic "
            f"between them uses the network, at {'' if device.network_gb_per_s else 'an assumed '}"
            f"{rate:g} GB/s for each GPU."
        )
    elif layout.gpus > 1 and device.link_gpus and layout.tp * layout.dp <= device.link_gpus:
        yield "The GPUs are taken to be joined by the optional NVLink bridge."
    uses_pcie = deployment.settings.offload_gib or (layout.gpus > 1 and not device.link_gb_per_s)
    if uses_pcie and not device.pcie_gb_per_s and device.gpus_per_node > 1:
        yield f"The registry gives no PCIe rate; {ASSUMED_PCIE_GB_PER_S:g} GB/s is assumed."
    if deployment.settings.offload_gib and device.shared_memory:
        yield "The CPU shares this memory, so offloading frees none of it in truth."


def device_notes(deployment: Deployment) -> Iterator[str]:
    device = deployment.device
    built_for = deployment.catalog.device_class
    if built_for.arch != device.arch:
        yield (
            f"{device.id} says it is {device.arch}, but its class {built_for.id} builds "
            f"{built_for.arch}. The kernels follow the class; run `met kernels check`."
        )
    used = ("memory_mib", "dram_gb_per_s", "peak_tflops")
    if doubted := [field for field in device.unverified if field.startswith(used)]:
        yield f"Unverified figures of {device.id}: {', '.join(doubted)}."
    if "memory_mib" in device.derived:
        yield f"The memory that a process sees on {device.id} is derived, not observed."
    if device.note:
        yield f"{device.id}: {device.note}"
