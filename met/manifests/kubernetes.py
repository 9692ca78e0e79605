"""Find the containers of any Kubernetes object or Helm values, whatever holds them.

Charts and operators nest containers in many ways, so the walk goes by shape. Each level hands
its replicas, node selector and volumes to those below it.
"""

import re
from typing import Any

from msgspec.structs import replace

from met.files import at
from met.findings import Finding
from met.manifests.commands import add_launch, follow_container, follow_shell_text
from met.manifests.config import flags_of, typed
from met.manifests.pods import enter, gpu_names, gpus_of, words_at
from met.manifests.site import Site
from met.manifests.values import count, split_words
from met.manifests.yaml_tables import Table, list_at, table_at, text_at

_VLLM = ("vllm", "serve")
_RENDER = "Check what the chart renders, with `helm template CHART | met check -`."
_REPLICAS = ("replicas", "replicaCount", "minReplicas")
_SKIPPED = re.compile(r"initContainers?|\w+Probe|lifecycle|metadata|status|workerTemplate|worker")
# The keys of `vllmConfig` that vLLM's production stack turns into flags. It passes no other on.
_STACK_KEYS = re.compile(
    "enable(ChunkedPrefill|PrefixCaching)|max(ModelLen|NumSeqs|Loras)|dtype|tensorParallelSize"
    "|pipelineParallelSize|gpuMemoryUtilization|runner|convert"
)
_KSERVE_SIZES = {
    "tensor": "tensor-parallel-size",
    "pipeline": "pipeline-parallel-size",
    "data": "data-parallel-size",
    "expert": "enable-expert-parallel",
}


def walk(node: Any, site: Site, volumes: list[Any] = []) -> None:  # noqa: B006 (it is only read)
    if isinstance(node, list):
        for item in node:
            walk(item, site, volumes)
    if not isinstance(node, Table) or text_at(node, "enabled").lower() == "false":
        return
    replicas = count(text_at(node, *_REPLICAS))
    site = replace(
        site,
        line=node.lines.get("args") or node.lines.get("command") or node.line,
        replicas=site.replicas if replicas is None else replicas,
        devices=gpu_names(node) or site.devices,
    )
    volumes, before = list_at(node, "volumes") or volumes, len(site.reading.launches)
    with site.blamed():
        if (kind := text_at(node, "kind")) in _KINDS:
            _KINDS[kind](table_at(node, "spec"), site)
        elif "modelURL" in node:
            _production_stack(node, site)
        elif {"image", "command", "args"} & node.keys():
            _container(node, enter(node, site, volumes))
    if len(site.reading.launches) > before:
        return
    if isinstance(node.get("run"), str):  # A SkyPilot task or a CI step holds a script.
        _task(node, site)
    for key, value in node.items():
        if not _SKIPPED.fullmatch(key):
            walk(value, site, volumes)
    if workers := at(node, "workerTemplate"):
        _add_workers(node, workers, site, before)


def _container(node: Table, site: Site) -> None:
    entrypoint = words_at(node, "command", site) or words_at(node, "image.command", site)
    arguments = words_at(node, "args", site) + words_at(node, "extraArgs", site)
    if not entrypoint and (model := text_at(node, "model", "model.name", "model.id", "modelName")):
        text = "Only the chart's templates say how these values become a launch line."
        site = site.noting(Finding("chart_value_unread", "unknown", text, _RENDER))
        arguments = arguments if model in arguments else [model, *arguments]
    if entrypoint or arguments:
        follow_container(entrypoint or None, arguments, site)


def _add_workers(group: Table, workers: Any, site: Site, before: int) -> None:
    """A LeaderWorkerSet's replica is one leader and `size` - 1 workers."""
    launches, size = site.reading.launches, count(at(group, "size")) or 1
    if len(launches) == before:
        walk(workers, site)
    own = next(filter(None, map(gpus_of, list_at(workers, "spec.containers"))), 0)
    for index, launch in enumerate(launches[before:], before):
        is_known = count(at(group, "size") or 1) and launch.site.gpus
        gpus = (launch.site.gpus or 0) + (size - 1) * own if is_known else None
        launches[index] = replace(launch, site=replace(launch.site, gpus=gpus, nodes=size))


def _task(node: Table, site: Site) -> None:
    name, _, gpus = text_at(node, "resources.accelerators").partition(":")
    pairs = (table_at(node, "envs") | table_at(node, "env")).items()
    environment = {key: value for key, value in pairs if isinstance(value, str)} | site.environment
    site = replace(site, line=node.lines["run"], environment=environment)
    if name:
        site = replace(site, devices=(name,), gpus=count(gpus or 1))
        site = replace(site, environment={**environment, "SKYPILOT_NUM_GPUS_PER_NODE": gpus or "1"})
    follow_shell_text(node["run"], site)


def _production_stack(spec: Table, site: Site) -> None:
    """An entry of `servingEngineSpec.modelSpec`, in vLLM's own Helm chart."""
    site = replace(enter(spec, site, []), gpus=count(at(spec, "requestGPU")))
    config = {"enable-lora": at(spec, "enableLoRA") if typed(at(spec, "enableLoRA")) else None}
    for key, value in table_at(spec, "vllmConfig").items():
        if _STACK_KEYS.fullmatch(key):
            config[re.sub("([A-Z])", r"-\1", key).lower()] = value
        elif key not in ("extraArgs", "v0", "v1"):
            text = f"met does not know what the chart does with vllmConfig.{key}."
            site = site.noting(Finding("chart_value_unread", "unknown", text, _RENDER))
    extra = words_at(spec, "vllmConfig.extraArgs", site)
    if "raySpec" in spec:
        extra += ["--distributed-executor-backend", "ray"]
    add_launch("vllm", _VLLM, [text_at(spec, "modelURL"), *flags_of(config), *extra], site)


def _llm_inference_service(spec: dict[str, Any], site: Site) -> None:
    """KServe's own template runs vLLM on `model.uri`, with the sizes of `parallelism`."""
    for pool in (spec, *list_at(spec, "prefill")):
        containers = list_at(pool, "template.containers")
        main: Any = next((one for one in containers if at(one, "name") == "main"), {})
        placed = replace(
            site, replicas=count(at(pool, "replicas")), devices=gpu_names(at(pool, "template"))
        )
        placed = enter(main, placed, list_at(pool, "template.volumes"))
        sizes = {flag: at(pool, f"parallelism.{key}") for key, flag in _KSERVE_SIZES.items()}
        extra = split_words(placed.environment.pop("VLLM_ADDITIONAL_ARGS", ""))
        if "worker" in pool:  # KServe then works out the number of nodes itself.
            placed = replace(placed, gpus=None)
        _serve_stored(main, text_at(spec, "model.uri"), [*flags_of(sizes), *extra], placed)


def _inference_service(spec: dict[str, Any], site: Site) -> None:
    predictor = table_at(spec, "predictor")
    model = table_at(predictor, "model")
    runtime = text_at(model, "modelFormat.name") + text_at(model, "runtime")
    if re.search("vllm|huggingface", runtime, re.IGNORECASE):
        replicas = count(at(predictor, "minReplicas"))
        site = enter(model, replace(site, replicas=replicas, devices=gpu_names(predictor)), [])
        # These flags belong to KServe's wrapper, which does not pass them on.
        arguments = re.sub(r"--model[_-]id\b", "--model", "\0".join(words_at(model, "args", site)))
        arguments = re.sub(r"--(model[_-](name|dir)|backend|task)[=\0][^\0]*", "", arguments)
        words = list(filter(None, arguments.split("\0")))
        site = replace(site, gpus=None) if "workerSpec" in predictor else site
        _serve_stored({}, text_at(model, "storageUri"), words, site)


def _kubeai_model(spec: dict[str, Any], site: Site) -> None:
    if text_at(spec, "engine") == "VLLM":
        profile, _, gpus = text_at(spec, "resourceProfile").partition(":")
        devices = (profile.replace("-gpu-", "-"),) if profile else ()
        site = replace(
            site, replicas=count(text_at(spec, *_REPLICAS)), devices=devices, gpus=count(gpus)
        )
        _serve_stored(spec, text_at(spec, "url"), [], enter(spec, site, []))


def _serve_stored(container: Any, uri: str, words: list[str], site: Site) -> None:
    """Serve a checkpoint that an operator fetches, and then mounts at /mnt/models."""
    launches, before = site.reading.launches, len(site.reading.launches)
    name = uri.removeprefix("hf://").partition(":")[0] if uri.startswith("hf://") else uri
    site = replace(site, line=getattr(container, "line", site.line))
    words = [*words, *words_at(container, "args", site)]
    if command := words_at(container, "command", site):
        follow_container(command, words_at(container, "args", site), site)
    else:
        is_named = any(word.partition("=")[0] == "--model" for word in words)
        add_launch("vllm", _VLLM, words if is_named or not name else [name, *words], site)
    for index, launch in enumerate(launches[before:], before):
        words = [re.sub("/mnt/models/?$", lambda _: name, word) for word in launch.arguments]
        launches[index] = replace(launch, arguments=tuple(words))


_KINDS = {
    "LLMInferenceService": _llm_inference_service,
    "InferenceService": _inference_service,
    "Model": _kubeai_model,
}
