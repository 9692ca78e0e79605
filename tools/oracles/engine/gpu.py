"""Answer vLLM's questions about the machine as an NVIDIA GPU would. Call `plug_in` first.

NVML and `torch.cuda` describe the card, and every compiled library is a shell that has any name.
vLLM's own platform code then runs unchanged. One process holds one kind of card.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
import transformers.modeling_utils  # noqa: F401 (it must look for its extras before they are faked)


class Card(NamedTuple):
    name: str
    capability: int
    memory_mib: int
    multiprocessors: int


CARDS = {
    "t4": Card("Tesla T4", 75, 14930, 40),
    "a100-sxm-80": Card("NVIDIA A100-SXM4-80GB", 80, 81151, 108),
    "l40s": Card("NVIDIA L40S", 89, 45458, 142),
    "l4": Card("NVIDIA L4", 89, 22565, 58),
    "h100-sxm": Card("NVIDIA H100 80GB HBM3", 90, 81079, 132),
    "h200-sxm": Card("NVIDIA H200", 90, 143157, 132),
    "b200": Card("NVIDIA B200", 100, 182631, 148),
    "rtx-5090": Card("NVIDIA GeForce RTX 5090", 120, 32109, 170),
}
_GPUS = 64
_ABSENT = (
    *("vllm._C", "vllm._moe_C", "vllm._flashmla", "vllm.vllm_flash_attn._vllm"),
    *("vllm.vllm_flash_attn.cute", "flashinfer", "torchvision", "cv2", "numba", "gguf"),
    *("xgrammar", "llguidance", "lark", "mistral_common", "openai_harmony", "oss_harmony"),
    *("cutlass", "cuda.bindings", "quack", "tilelang", "deep_gemm"),
    *("anthropic", "mcp", "uvicorn", "model_hosting_container_standards", "prometheus_fastapi"),
)
_COMPILED_OPS = ("_C", "_moe_C", "_vllm_fa", "_flashmla")


def always(value):
    return lambda *arguments, **keywords: value


def patch(module, **values):
    vars(import_module(module)).update(values)


class _Shell(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper() and not name.isupper():
            # Such a name may be subclassed, or be the type of a pydantic field.
            anything = classmethod(always({"type": "any"}))
            members = {"__get_pydantic_core_schema__": anything, "__init__": always(None)}
            vars(self)[name] = type(name, (), members)
        if name.endswith("_bytes"):  # These size a kernel's workspace.
            return always(1)
        return vars(self).setdefault(name, MagicMock(name=name))


class _Inert:
    """A stream or an event. A mock for each would take a tenth of a model's build."""

    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return always(None)


class _ShellImporter:
    def find_spec(self, name, path=None, target=None):
        absent = name == "cuda" or name.startswith(_ABSENT)
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return _Shell(spec.name)

    def exec_module(self, module):
        pass


def plug_in(device: str) -> Card:
    card = CARDS[device]
    sys.meta_path.insert(0, _ShellImporter())
    _fake_ops(card.capability)
    _fake_torch(card)
    patch(
        "vllm.third_party.pynvml",
        nvmlInit=always(None),
        nvmlShutdown=always(None),
        nvmlDeviceGetCount=always(_GPUS),
        nvmlDeviceGetHandleByIndex=always(0),
        nvmlDeviceGetName=always(card.name),
        nvmlDeviceGetCudaComputeCapability=always(divmod(card.capability, 10)),
        nvmlDeviceGetMemoryInfo=always(SimpleNamespace(total=card.memory_mib << 20)),
    )
    patch("vllm.platforms", _current_platform=None)  # Importing NVML has already looked for a GPU.
    platform = type(import_module("vllm.platforms").current_platform)
    platform.device_count = always(_GPUS)
    platform.is_pin_memory_available = always(False)
    platform.get_cuda_runtime_major = always(13)
    _fake_libraries()
    return card


def _fake_torch(card):
    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.memory_mib << 20,
        multi_processor_count=card.multiprocessors,
        is_integrated=False,
    )
    patch(
        "torch.cuda",
        get_device_properties=always(properties),
        get_device_capability=always((major, minor)),
        get_device_name=always(card.name),
        current_device=always(0),
        Stream=_Inert,
        Event=_Inert,
    )
    patch("torch.accelerator", current_device_index=always(0))
    import_module("torch.fx.experimental._config").meta_nonzero_assume_all_nonzero = True


def _fake_ops(capability):
    """Each compiled op exists, and the probes among them answer as in vLLM's csrc/."""
    probes = {
        "cutlass_scaled_mm_supports_fp8": capability >= 89,
        "cutlass_scaled_mm_supports_block_fp8": capability >= 90,
        "cutlass_scaled_mm_supports_fp4": capability >= 100,
        "cutlass_group_gemm_supported": 90 <= capability < 110,
    }
    namespace, register = type(torch.ops.aten), torch.library.register_fake
    look_up = namespace.__getattr__

    def look_up_or_invent(ops, name):
        if name.startswith("_") or not ops.name.startswith(_COMPILED_OPS):
            return look_up(ops, name)
        return vars(ops).setdefault(name, MagicMock(return_value=probes.get(name, True)))

    def register_if_real(op, *arguments, **keywords):
        if str(op).startswith(_COMPILED_OPS):
            return lambda function: function
        return register(op, *arguments, **keywords)

    namespace.__getattr__ = look_up_or_invent
    torch.library.register_fake = register_if_real


def _fake_libraries():
    """Triton, FlashInfer and DeepGEMM count as installed, as they are in vLLM's own image."""
    triton = import_module("vllm.triton_utils").triton
    triton.Config = lambda kwargs=None, num_warps=4, num_stages=1, **others: SimpleNamespace(
        kwargs=kwargs, num_warps=num_warps, num_stages=num_stages
    )
    flashinfer = vars(import_module("vllm.utils.flashinfer"))
    flashinfer.update({name: always(True) for name in flashinfer if name.startswith("has_")})
    patch("vllm.config.vllm", HAS_TRITON=True)
    # This serves only to reload weights later, and takes a quarter of a model's build.
    patch("vllm.model_executor.model_loader.utils", record_metadata_for_reloading=always(None))
    # A second process would not see this GPU.
    patch("vllm.model_executor.models.registry", _run_in_subprocess=lambda function: function())
