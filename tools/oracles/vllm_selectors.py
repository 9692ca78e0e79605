"""Run vLLM's own kernel selectors for one compute capability, with no GPU and no torch.

    python -m tools.oracles.vllm_selectors UNPACKED_WHEEL CAPABILITY < cases.json

A case is a `Query` as JSON, with its `family` and `forced`. Each answer is the class or backend
that vLLM picks, or null where it refuses. This gives the selection alone, not load gates or what a
kernel raises later. Compiled checks are written out here, and pinned packages count as present.
"""

import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from tools.oracles import vllm_stubs

LAYERS = "vllm.model_executor.layers"


class Settings(SimpleNamespace):
    """A config object on which every option that is not given is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


def resolve(qualified):
    module, _, name = qualified.rpartition(".")
    return getattr(import_module(module), name)


def refuse(*arguments, **keywords):
    raise ValueError("not asked")


def fake_machine(capability, config):
    def patch(module, **values):
        vars(import_module(module)).update(values)

    def always(value):
        return lambda *arguments, **keywords: value

    class Off:
        def __getattr__(self, name):
            return always(False)

    torch = import_module("torch")
    patch("torch", __version__="2.13.0", version=Settings(cuda="13.0"))
    patch("torch", finfo=always(Settings(min=-448.0, max=448.0, tiny=0.0)))
    patch("vllm._aiter_ops", rocm_aiter_ops=Off())
    patch(
        "vllm.config",
        get_current_vllm_config=always(config),
        get_current_vllm_config_or_none=always(config),
    )
    patch(
        "vllm._custom_ops",
        cutlass_scaled_mm_supports_fp8=always(capability >= 89),
        cutlass_scaled_mm_supports_block_fp8=always(capability >= 90),
        cutlass_scaled_mm_supports_fp4=always(100 <= capability < 130),
        cutlass_group_gemm_supported=always(90 <= capability < 110),
        mxfp4_experts_quant_supported=always(100 <= capability < 110),
    )
    patch("vllm.utils.import_utils", has_b12x=always(False), has_fbgemm_gpu=always(False))
    patch("vllm.utils.import_utils", import_pynvml=always(Off()), resolve_obj_by_qualname=resolve)
    pinned = ("has_deep_gemm", "has_humming", "has_triton_kernels")
    patch("vllm.utils.import_utils", **dict.fromkeys(pinned, always(True)))
    patch(f"{LAYERS}.quantization.online.requantization", is_requantization_source=always(False))
    patch("vllm.config.quantization", user_activation_override=always((None, False)))
    for module in ("vllm.utils.torch_utils", "vllm.v1.kv_cache_interface"):
        patch(module, is_quantized_kv_cache=lambda name: name.startswith("fp8"))
    interface = import_module("vllm.platforms.interface")
    patch("vllm.platforms", PlatformEnum=interface.PlatformEnum, CpuArchEnum=interface.CpuArchEnum)

    class Platform(import_module("vllm.platforms.cuda").CudaPlatformBase):
        get_device_capability = staticmethod(
            always(interface.DeviceCapability(*divmod(capability, 10)))
        )
        get_device_name = staticmethod(always("NVIDIA"))
        get_cuda_runtime_major = staticmethod(always(13))
        fp8_dtype = staticmethod(always(torch.float8_e4m3fn))

    patch("vllm.platforms", current_platform=Platform())
    flashinfer = import_module("vllm.utils.flashinfer")
    present = [name for name in vars(flashinfer) if name.startswith("has_")]
    patch("vllm.utils.flashinfer", **dict.fromkeys(present, always(True)))
    patch("vllm.utils.flashinfer", has_flashinfer_fp8_blockscale_gemm=always(capability == 90))
    patch("vllm.utils.deep_gemm", _lazy_init=always(None), _nvcc_version=always((13, 0)))
    # Which activations Humming falls back to changes a warning, and never the pick.
    patch(f"{LAYERS}.quantization.utils.humming.schema", check_and_fallback_input_schema=refuse)
    attention = import_module("vllm.vllm_flash_attn.flash_attn_interface")
    vars(attention).update(FA2_AVAILABLE=True, FA3_AVAILABLE=True, FA4_AVAILABLE=True)


def call(function, **offered):
    """Pass only the arguments that this version takes."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})


def dtype_of(case):
    return getattr(import_module("torch"), {"bf16": "bfloat16", "fp16": "float16"}[case["dtype"]])


def quant_keys(case):
    keys = import_module(f"{LAYERS}.quantization.utils.quant_utils")
    names = {
        "fp8_static": ("kFp8StaticTensorSym", "kFp8StaticTensorSym"),
        "fp8": ("kFp8StaticChannelSym", "kFp8DynamicTokenSym"),
        "fp8_a16": ("kFp8StaticChannelSym", "kFp8DynamicTensorSym"),
        "fp8_block": ("kFp8Static128BlockSym", "kFp8Dynamic128Sym"),
        "nvfp4": ("kNvfp4Static", "kNvfp4Dynamic"),
        "nvfp4_a16": ("kNvfp4Static", ""),
        "mxfp4": ("kMxfp4Static", "kMxfp4Dynamic"),
        "int_a16": ("kInt4Static", ""),
    }
    return [vars(keys).get(name) for name in names.get(case["family"], ("", ""))]


def pick_linear(case):
    linear = import_module("vllm.model_executor.kernels.linear")
    for kernel in vars(linear).values():
        if isinstance(kernel, type) and kernel.__name__.endswith("Kernel"):
            kernel.__init__ = lambda *arguments, **keywords: None
    family, dtype = case["family"], dtype_of(case)
    if family in ("int_a16", "int4_fp8"):
        return pick_mixed_precision(case, linear)
    weight_key, activation_key = quant_keys(case)
    name = "wfp8_a16" if family == "fp8_a16" else family.partition("_")[0]
    kernel = call(
        getattr(linear, f"init_{name}_linear_kernel"),
        **({"activation_quant_key": activation_key} if activation_key else {}),
        weight_quant_key=weight_key,
        input_dtype=dtype,
        out_dtype=dtype,
        act_dtype=dtype,
        weight_shape=(case["n"], case["k"]),
        use_a16=family == "nvfp4_a16",
        is_channelwise=True,
        is_static_input_scheme=False,
        input_symmetric=True,
        module_name="",
    )
    return type(kernel).__name__


def pick_mixed_precision(case, linear):
    scheme, types = case["scheme"], import_module("vllm.scalar_type").scalar_types
    element, _, scales = scheme["weight"].partition("/")
    zero_points, fp8 = scheme.get("zero_points", False), case["family"] == "int4_fp8"
    bias = "" if zero_points else {"int4": "b8", "int8": "b128"}[element]
    config = call(
        linear.MPLinearLayerConfig,
        full_weight_shape=(case["k"], case["n"]),
        partition_weight_shape=(case["k"], case["n"]),
        weight_type=types.int4 if fp8 else getattr(types, f"u{element}{bias}"),
        act_type=import_module("torch").float8_e4m3fn if fp8 else dtype_of(case),
        out_type=dtype_of(case),
        group_size=-1 if scales == "channel" else int(scales[1:]),
        zero_points=zero_points,
        has_g_idx=scheme.get("act_order", False),
    )
    return linear.choose_mp_linear_kernel(config).__name__


def moe_config(case):
    configs = import_module(f"{LAYERS}.fused_moe.config")
    activations = import_module(f"{LAYERS}.fused_moe.activation").MoEActivation
    parallel = configs.FusedMoEParallelConfig.make_no_parallel()
    parallel.ep_size, parallel.dp_size = case["moe_ep"], case["dp"]
    parallel.use_ep, parallel.all2all_backend = case["moe_ep"] > 1, "allgather_reducescatter"
    activation = case["activation"].replace("_oai", "oai") + "_no_mul" * (not case["gated"])
    return configs.FusedMoEConfig(
        num_experts=case["experts"],
        experts_per_token=case["topk"],
        hidden_dim=case["k"],
        intermediate_size=case["n"],
        num_local_experts=case["experts"] // case["moe_ep"],
        num_logical_experts=case["experts"],
        activation=activations[activation.upper()],
        device="cuda",
        routing_method=configs.get_routing_method_type(
            case["scoring"],
            case["topk"],
            case["renormalise"],
            case["expert_groups"],
            case["score_bias"],
        ),
        moe_parallel_config=parallel,
        in_dtype=dtype_of(case),
        moe_backend=case["forced"] or "auto",
        max_num_tokens=8192,
        has_bias=case["bias"],
    )


def integer_weights(oracle):
    """compressed-tensors' description of INT4 weights in groups of 128."""
    arguments = vars(oracle).get("QuantizationArgs", object)
    fields = {"group_size": 128, "actorder": None, "strategy": "group"}
    return type("Weights", (arguments,), fields)()


def pick_moe(case):
    stem = case["family"].partition("_")[0].replace("unquantised", "unquantized")
    file, selector = {
        "mxfp4_a8": ("mxfp4", "deepseek_v4_mxfp4"),
        "int_a16": ("int_wna16", "wna16"),
    }.get(case["family"], (stem, stem))
    oracle = import_module(f"{LAYERS}.fused_moe.oracle.{file}")
    weight_key, activation_key = quant_keys(case)
    config = moe_config(case)
    backend, _ = call(
        getattr(oracle, f"select_{selector}_moe_backend"),
        **({"weight_key": weight_key, "activation_key": activation_key} if weight_key else {}),
        config=config,
        moe_config=config,
        allow_vllm_cutlass=case["scheme"].get("dialect") == "compressed_tensors",
        quant_config=integer_weights(oracle),
        may_have_zp=False,
        may_have_bias=False,
        allow_tile_padding=True,
    )
    return backend.name


def pick_attention(case):
    platform = import_module("vllm.platforms").current_platform
    selector = import_module("vllm.v1.attention.selector").AttentionSelectorConfig(
        head_size=case["head_dim"],
        dtype=dtype_of(case),
        kv_cache_dtype="fp8" if case["kv_format"] == "fp8" else "auto",
        block_size=None,
        use_mla=case["op"] != "attention",
        has_sink=case["sinks"],
        use_mm_prefix=case["image_prefix"],
        use_sparse=case["op"] == "sparse_mla",
    )
    capability = platform.get_device_capability()
    if case["forced"]:
        backends = import_module("vllm.v1.attention.backends.registry").AttentionBackendEnum
        backend = backends[case["forced"].upper()]
        import_module("vllm.config").get_current_vllm_config().attention_config.backend = backend
        check = backend.get_class().validate_configuration
        return None if check(device_capability=capability, **selector._asdict()) else backend.name
    valid, invalid = platform.get_valid_backends(capability, selector, case["heads"])
    if "Error" in str(invalid):
        raise RuntimeError(f"a backend did not import: {invalid}")
    return valid[0].backend.name if valid else None


def pick(case, config):
    text = Settings(
        model_type=case["model_type"],
        qk_nope_head_dim=case["nope_dim"],
        qk_rope_head_dim=64,
        kv_lora_rank=case["head_dim"] - 64,
        v_head_dim=case["v_head_dim"],
        index_topk=case["index_topk"] or None,
        num_attention_heads=case["heads"],
    )
    config.model_config = Settings(
        hf_text_config=text,
        hf_config=text,
        is_mm_prefix_lm=case["image_prefix"],
        dtype=dtype_of(case),
        get_num_attention_heads=lambda parallel: case["heads"],
        get_num_kv_heads=lambda parallel: case["kv_heads"],
        get_head_size=lambda: case["head_dim"],
    )
    config.cache_config = Settings(cache_dtype="fp8" if case["kv_format"] == "fp8" else "auto")
    config.attention_config = Settings()
    linear_backend = case["forced"] if case["op"] == "linear" else ""
    config.kernel_config = Settings(linear_backend=linear_backend or "auto")
    try:
        return {"linear": pick_linear, "moe": pick_moe}.get(case["op"], pick_attention)(case)
    except (ValueError, NotImplementedError):
        return None


def main():
    cases = json.load(sys.stdin)
    vllm_stubs.install(Path(sys.argv[1]))
    config = Settings(
        parallel_config=Settings(
            expert_placement_strategy="linear",
            tensor_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
    )
    fake_machine(int(sys.argv[2]), config)
    json.dump([pick(case, config) for case in cases], sys.stdout)


if __name__ == "__main__":
    main()
