"""The steps of `vllm serve` that need no kernel, by vLLM's own code. Call `gpu.plug_in` first.

    config = configure(parse([checkpoint, *flags]))
    stages = load(config)
    cache = size_cache(config, stages, cache_bytes)

Each step raises what vLLM raises. Models are built on torch's meta device, as the first tensor and
data rank of every pipeline stage. Activation and graph memory need a GPU, so the cache's bytes are
an input. As a program, this takes DEVICE CHECKPOINT FLAGS... and prints what it finds.
"""

import sys
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

import torch

from tools.oracles.engine.gpu import always, patch, plug_in

_COMMUNICATOR = MagicMock()


class Stage(NamedTuple):
    parameter_bytes: int  # These are as stored, before a kernel repacks them.
    layers: dict  # The layers that attend or keep a state, by name.


def named(qualified):
    """vLLM may be imported only once the GPU is there."""
    module, _, name = qualified.rpartition(".")
    return getattr(import_module(f"vllm.{module}"), name)


@cache
def _parser():
    def refuse(message):
        raise ValueError(message)

    try:
        add_arguments = named("entrypoints.openai.cli_args.make_arg_parser")
    except ImportError:
        add_arguments = named("entrypoints.common.cli_args.make_arg_parser")
    parser = add_arguments(named("utils.argparse_utils.FlexibleArgumentParser")())
    parser.error = refuse
    return parser, sys.modules[add_arguments.__module__].validate_parsed_serve_args


def parse(words):
    """Read the words after `vllm serve`. A refusal is a `ValueError`."""
    parser, validate = _parser()
    arguments = parser.parse_args(list(words))
    validate(arguments)
    arguments.model = arguments.model_tag or arguments.model
    return arguments


def configure(arguments):
    arguments.skip_tokenizer_init = True
    engine = named("engine.arg_utils.AsyncEngineArgs").from_cli_args(arguments)
    config = engine.create_engine_config(named("usage.usage_lib.UsageContext").OPENAI_API_SERVER)
    parallel = config.parallel_config
    if not config.model_config.is_moe:  # As in `run_engine_core`, such ranks are separate engines.
        parallel.data_parallel_size = parallel.data_parallel_size_local = 1
    return config


def load(config):
    platform = named("platforms.current_platform")
    platform.check_if_supports_dtype(config.model_config.dtype)
    compilation, stages = config.compilation_config, []
    mode, compilation.mode = compilation.mode, 0
    for rank in range(config.parallel_config.pipeline_parallel_size):
        _join_groups(config.parallel_config, rank)
        compilation.static_forward_context = {}
        with _on_meta(config):
            models = [_build(config, config.model_config)]
            if named("distributed.get_pp_group")().is_last_rank:
                models += _drafters(config)
        with named("config.set_current_vllm_config")(config):
            platform.update_block_size_for_backend(config)
        if config.lora_config and not named("model_executor.models.supports_lora")(models[0]):
            raise ValueError(f"{type(models[0]).__name__} does not support LoRA")
        sizes = (one.numel() * one.element_size() for model in models for one in model.parameters())
        stages.append(Stage(sum(sizes), compilation.static_forward_context))
    compilation.mode = mode
    return stages


def size_cache(config, stages, cache_bytes):
    """The scheduler's `KVCacheConfig`, when profiling leaves these bytes on every stage."""
    executor = _Executor(config, stages, cache_bytes)
    core = SimpleNamespace(model_executor=executor, collective_rpc=always(None))
    with named("config.set_current_vllm_config")(config):
        return named("v1.engine.core.EngineCore")._initialize_kv_caches(core, config)


class _Group(SimpleNamespace):
    __hash__ = object.__hash__  # vLLM caches some answers by group.


def _join_groups(parallel, stage):
    def group(size, rank=0):
        ranks = _Group(size=always(size), rank=always(rank))
        return _Group(
            world_size=size,
            rank=rank,
            rank_in_group=rank,
            local_rank=0,
            ranks=list(range(size)),
            is_first_rank=rank == 0,
            is_last_rank=rank == size - 1,
            device_group=ranks,
            cpu_group=ranks,
            device_communicator=_COMMUNICATOR,
        )

    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    patch(
        "vllm.distributed.parallel_state",
        _TP=group(tp),
        _DP=group(dp),
        _EP=group(tp * dp),
        _PP=group(parallel.pipeline_parallel_size, stage),
        _DCP=group(parallel.decode_context_parallel_size),
        _PCP=group(1),
        _WORLD=group(1),
    )


class _NoGpuTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.item and arguments[0].is_meta:
            return 1  # Only scales are read this way, as a layer is built.
        if keywords and str(keywords.get("device", "cpu")) != "cpu":
            keywords = keywords | {"device": "meta"}
        return function(*arguments, **(keywords or {}))


@contextmanager
def _on_meta(config):
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(config.model_config.dtype)
    try:
        with named("config.set_current_vllm_config")(config), torch.device("meta"), _NoGpuTensors():
            yield
    finally:
        torch.set_default_dtype(dtype)


def _build(config, model_config, prefix=""):
    build = named("model_executor.model_loader.utils.initialize_model")
    return build(config, model_config=model_config, prefix=prefix)


def _drafters(config):
    speculation = config.speculative_config
    if speculation is None or "ngram" in speculation.method:
        return []
    layers = config.compilation_config.static_forward_context
    targets, draft = set(layers), speculation.draft_model_config
    if speculation.method == "draft_model":
        own = copy(config)
        own.model_config, own.quant_config = draft, None
        model = _build(own, draft, "draft_model")
    else:
        model = _build(config, draft)
        for name, module in model.named_modules():
            if name.endswith(("embed_tokens", "lm_head", "shared_head.head")):
                module._parameters.clear()  # The head borrows these from its target.
    for name in layers.keys() - targets:
        layers[name].is_draft_layer = True
    return [model]


class _Executor:
    """What the engine's core asks of its workers, answered by their own helpers."""

    def __init__(self, config, stages, cache_bytes):
        self._config, self._stages = config, stages
        self.determine_available_memory = always([cache_bytes] * len(stages))
        self.compile_or_warm_up_model = always([])
        self.extensible_kv_cache_unsupported_reason = always(None)
        self.extend_kv_cache = always(None)
        helpers = self._helpers = import_module("vllm.v1.worker.gpu.attn_utils")
        self.get_kv_cache_specs = lambda: self._ask_each(helpers.get_kv_cache_spec)
        self.get_kv_cache_layer_configs = lambda: self._ask_each(helpers.get_kv_cache_layer_configs)

    def __getattr__(self, name):
        """The setters and the list of layouts are the worker's own."""
        method = getattr(named("v1.worker.worker_base.WorkerBase"), name)
        worker = SimpleNamespace(vllm_config=self._config)
        return lambda *arguments: self._ask_each(lambda _: method(worker, *arguments))

    def _ask_each(self, question):
        answers = []
        for stage in self._stages:
            self._config.compilation_config.static_forward_context = stage.layers
            answers.append(question(self._config))
        return answers

    def initialize_from_config(self, caches):
        self._ask_each(partial(self._check_cache, iter(caches)))

    def _check_cache(self, caches, config):
        """The checks of `initialize_kv_cache`, without its buffers."""

        def use_builder_class(group, **keywords):
            support = group.backend.get_builder_cls().get_cudagraph_support
            group.metadata_builders = [SimpleNamespace(get_cudagraph_support=support)]

        named("v1.worker.utils.AttentionGroup").create_metadata_builders = use_builder_class
        cache = deepcopy(next(caches))
        _, support, _ = self._helpers.init_attn_backend(cache, config, torch.device("meta"))
        config.compilation_config.resolve_cudagraph_mode_and_sizes(
            support.min_cg_support,
            support.min_cg_attn_backend,
            1 + config.num_speculative_tokens,
            kv_cache_config=cache,
            max_num_reqs=config.scheduler_config.max_num_seqs,
        )
        named("v1.worker.cp_utils.check_attention_cp_compatibility")(config)


def facts_of(config, stages, cache):
    """What vLLM would log about a server that starts."""
    scheduler, sized = config.scheduler_config, config.cache_config
    return {
        "parameter_bytes": max(stage.parameter_bytes for stage in stages),
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "block_tokens": sized.block_size,
        "blocks": cache.num_blocks,
        "concurrency": round(sized.kv_cache_max_concurrency or 0, 4),
    }


def main(device, *words):
    plug_in(device)
    config = configure(parse(words))
    stages = load(config)
    cache = size_cache(config, stages, config.cache_config.kv_cache_memory_bytes or 8 << 30)
    print(facts_of(config, stages, cache))


if __name__ == "__main__":
    main(*sys.argv[1:])
