"""Read one container of Kubernetes or of a Helm chart: its image, variables, files and GPUs."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from met.files import at
from met.manifests.site import Site
from met.manifests.values import count, opaque, split_words
from met.manifests.yaml_tables import list_at, table_at, text_at

_GPU_RESOURCE = re.compile(r"(nvidia|amd)\.com/(gpu|mig-.*)|google\.com/tpu|gpu")
# The keys of node labels whose value names a GPU or a machine that holds one.
_GPU_LABEL = re.compile(
    r"gpu.?(product|name|type|model|class)|accelerator(.type|.name)?$|product-name|instance-type$"
    r"|instance-family$|(^|[/.])gpu$",
    re.IGNORECASE,
)
_SELECTORS = ("nodeSelector", "defaultPodOptions.nodeSelector", "pod.nodeSelector")


def gpu_names(pod: Any) -> tuple[str, ...]:
    """The GPUs that a pod's selector or required affinity allows."""
    labels = [(key, [value]) for path in _SELECTORS for key, value in table_at(pod, path).items()]
    required = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution."
    for path in (required, f"defaultPodOptions.{required}", ""):
        for term in list_at(pod, f"{path}nodeSelectorTerms"):
            rules = [
                rule for rule in list_at(term, "matchExpressions") if at(rule, "operator") == "In"
            ]
            labels += [(text_at(rule, "key"), list_at(rule, "values")) for rule in rules]
    if named := text_at(pod, "metadata.annotations.met/device"):
        return (named,)
    labels = [(key, values) for key, values in labels if _GPU_LABEL.search(key)]
    # A label for the GPU itself says more than one for the machine.
    exact = [(key, values) for key, values in labels if not re.search("instance-[tf]|gpu$", key)]
    names = (str(value) for _, values in exact or labels for value in values)
    return tuple(dict.fromkeys(name for name in names if name.lower() not in ("true", "on", "yes")))


def gpus_of(container: Any) -> int | None:
    return next((count(value) for _, value in _gpu_resources(container)), None)


def _gpu_resources(container: Any) -> Iterator[tuple[str, Any]]:
    for path in ("resources.limits", "resources.requests"):
        yield from (
            pair for pair in table_at(container, path).items() if _GPU_RESOURCE.fullmatch(pair[0])
        )


def image_of(node: Any) -> str:
    name = text_at(node, "image", "image.repository", "image.name", "repository")
    tag = text_at(node, "image.tag", "imageTag", "tag")
    return f"{name}:{tag}" if name and tag and ":" not in name.rpartition("/")[2] else name


def enter(container: Any, site: Site, volumes: list[Any]) -> Site:
    """The site within a container."""
    environment: dict[str, str] = {}
    for source in list_at(container, "envFrom"):
        data = site.reading.config_maps.get(text_at(source, "configMapRef.name"), {})
        environment |= {text_at(source, "prefix") + name: value for name, value in data.items()}
    pairs = table_at(container, "env").items()
    entries = [
        {"name": name, **(value if isinstance(value, dict) else {"value": value})}
        for name, value in pairs
    ]
    for entry in entries or list_at(container, "env") + list_at(container, "extraEnv"):
        name, source = text_at(entry, "name"), at(entry, "valueFrom.configMapKeyRef")
        data = site.reading.config_maps.get(text_at(source, "name"), {})
        value = data.get(text_at(source, "key"), site.reading.given.get(name, opaque(name)))
        environment[name] = (
            value if at(entry, "valueFrom") else _filled(text_at(entry, "value"), environment, site)
        )
    if slices := [name for name, _ in _gpu_resources(container) if "/mig-" in name]:
        site = replace(site, devices=tuple(slices[:1]))
    return replace(
        site,
        image=image_of(container) or site.image,
        environment=environment,
        texts=dict(_mounted_texts(container, site, volumes)),
        mounts={
            text_at(mount, "mountPath"): text_at(volume, "hostPath.path")
            for mount in list_at(container, "volumeMounts")
            for volume in volumes
            if at(volume, "name") == at(mount, "name") and at(volume, "hostPath.path")
        },
        gpus=gpus_of(container) or site.gpus,
    )


def _mounted_texts(container: Any, site: Site, volumes: list[Any]) -> Iterator[tuple[str, str]]:
    maps = {text_at(volume, "name"): at(volume, "configMap") for volume in volumes}
    for mount in list_at(container, "volumeMounts"):
        source, folder = maps.get(text_at(mount, "name")), text_at(mount, "mountPath").rstrip("/")
        paths = {text_at(item, "key"): text_at(item, "path") for item in list_at(source, "items")}
        for key, text in site.reading.config_maps.get(text_at(source, "name"), {}).items():
            path = paths.get(key, key)
            if text_at(mount, "subPath") in ("", path):
                yield folder if text_at(mount, "subPath") else f"{folder}/{path}", text


def words_at(node: Any, path: str, site: Site) -> list[str]:
    """A command or its arguments, with `$(NAME)` filled as the kubelet fills it."""
    value = at(node, path)
    words = split_words(value) if isinstance(value, str) else list_at(node, path)
    variables = site.reading.given | site.environment
    return [_filled(word, variables, site) for word in words if isinstance(word, str)]


def _filled(text: str, variables: dict[str, str], site: Site) -> str:
    def fill(found: re.Match[str]) -> str:
        value = site.reading.copied(variables.get(found[1], found[0])) if found[1] else "$"
        # A shell would take an unfilled reference for a command, and so lose its name.
        return opaque(found[1]) if value == found[0] and found[1].isupper() else value

    return re.sub(r"\$\$|\$\(([\w.-]+)\)", fill, text)
