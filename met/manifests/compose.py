"""Read a Compose file's services."""

import posixpath
from typing import Any

from msgspec.structs import replace

from met.files import MAX_NESTING, at
from met.manifests.commands import follow_container
from met.manifests.docker import bind_mounts, listed
from met.manifests.dockerfile import read_dockerfile
from met.manifests.site import Site
from met.manifests.values import assignments, count, split_words
from met.manifests.variables import env_file, interpolate
from met.manifests.yaml_tables import Table, list_at, load_documents, table_at, text_at


def follow_compose(document: Table, site: Site) -> None:
    variables = env_file(site.text(".env"), site) | site.environment
    site = replace(site, environment=variables, secrets=variables)
    for name, service in table_at(document, "services").items():
        if isinstance(service, Table):
            line = service.lines.get("command") or service.lines.get("entrypoint") or service.line
            whole = _filled(_extended(name, document, site, 0), site)
            with replace(site, line=line).blamed() as placed:
                _follow_service(whole, _filled(table_at(document, "configs"), site), placed)


def _extended(name: str, document: Any, site: Site, depth: int) -> Any:
    service: Any = table_at(document, "services").get(name)
    if not (base := text_at(service, "extends", "extends.service")):
        return service
    if depth > MAX_NESTING:
        raise RecursionError
    if path := text_at(service, "extends.file"):
        document = next(iter(load_documents(site.text(path) or "")), None)
    inherited = _extended(base, document, site, depth + 1) or {}
    variables = _environment(inherited, site) | _environment(service, site)
    return {**inherited, **service, "environment": variables}


def _filled(node: Any, site: Site) -> Any:
    if isinstance(node, dict):
        return {key: _filled(value, site) for key, value in node.items()}
    if isinstance(node, list):
        return [_filled(item, site) for item in node]
    return interpolate(node, site.environment, site) if isinstance(node, str) else node


def _environment(service: Any, site: Site) -> dict[str, str]:
    pairs = table_at(service, "environment").items()
    words = [name if value is None else f"{name}={value}" for name, value in pairs]
    return assignments(words or map(str, list_at(service, "environment")), site.environment)


def _follow_service(service: dict[str, Any], configs: dict[str, Any], site: Site) -> None:
    environment: dict[str, str] = {}
    for entry in list_at(service, "env_file"):
        environment |= env_file(site.text(text_at(entry, "path") or str(entry)), site)
    environment |= _environment(service, site)
    mounts = bind_mounts(
        f"{at(volume, 'source')}:{at(volume, 'target')}"
        if isinstance(volume, dict)
        else str(volume)
        for volume in list_at(service, "volumes")
    )
    texts = {}
    for entry in list_at(service, "configs"):
        name = text_at(entry, "source") or str(entry)
        content = text_at(configs.get(name), "content") or site.text(
            text_at(configs.get(name), "file")
        )
        texts[text_at(entry, "target") or f"/{name}"] = content or ""
    entrypoint, command = _words(service.get("entrypoint")), _words(service.get("command"))
    container = replace(site, image=text_at(service, "image"), environment={}, mounts={})
    if "build" in service:
        context = text_at(service, "build", "build.context") or "."
        path = posixpath.join(context, text_at(service, "build.dockerfile") or "Dockerfile")
        text = text_at(service, "build.dockerfile_inline") or site.text(path)
        if text:
            own_entrypoint, own_command, container = read_dockerfile(text, site, context)
            if entrypoint is None:
                entrypoint, command = own_entrypoint, command or own_command
    container = replace(
        container,
        line=site.line,
        environment=container.environment | environment,
        mounts=(container.mounts or {}) | mounts,
        texts=texts,
        gpus=_gpus(service) or listed(environment.get("NVIDIA_VISIBLE_DEVICES")),
        replicas=count(text_at(service, "deploy.replicas", "scale", "x-met.replicas")),
        devices=tuple(filter(None, [text_at(service, "x-met.device")])),
    )
    follow_container(entrypoint, command or [], container)


def _words(command: Any) -> list[str] | None:
    if isinstance(command, str):
        return split_words(command)
    return [str(word) for word in command] if isinstance(command, list) else None


def _gpus(service: dict[str, Any]) -> int | None:
    requests = list_at(service, "deploy.resources.reservations.devices") + list_at(service, "gpus")
    ids = [str(name) for request in requests for name in list_at(request, "device_ids")]
    ids += [name for name in map(str, list_at(service, "devices")) if "/gpu=" in name]
    if ids:
        return listed(",".join(name.rpartition("=")[2] for name in ids))
    return next(filter(None, (count(at(request, "count")) for request in requests)), None)
