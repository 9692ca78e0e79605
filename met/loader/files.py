"""Read a `Model` from a checkpoint's own files, on this machine or on the Hub."""

from pathlib import Path

from msgspec.structs import replace

from met.checkpoint import source as sources
from met.checkpoint.config import read_config
from met.checkpoint.faults import faults
from met.checkpoint.fields import Fields
from met.checkpoint.headers import Headers, read_headers
from met.checkpoint.hub import open_repository, recall, remember
from met.checkpoint.hub_requests import NotOnHub
from met.checkpoint.model import Model
from met.checkpoint.quantisation import read_quantisation
from met.checkpoint.source import CONFIG, QUANT_CONFIG, Source, read_table
from met.circuit.schemes import assign_schemes
from met.errors import MetError
from met.progress import Progress


def from_path(path: Path, progress: Progress) -> Model:
    if not path.is_dir():
        return _from_config(sources.lone_config(path), path.name)
    folder = sources.open_folder(path)
    sources.refuse_unless_model(folder)
    return _with_headers(_from_config(folder), read_headers(folder, progress))


def from_hub(name: str, revision: str | None, progress: Progress) -> Model:
    repository = open_repository(name, revision)
    sources.refuse_unless_model(repository)
    model = _from_config(repository)
    key = f"headers-{repository.commit}"
    headers = recall(name, key, Headers)
    if headers is None:
        try:
            headers = read_headers(repository, progress)
        except NotOnHub as error:  # A failure that may pass is an error, or plans would vary.
            why = f"The safetensors headers could not be read ({error.cause})"
            headers = Headers(notes=(f"{why}, so formats and bytes come from the config alone.",))
        else:
            if repository.complete:
                remember(name, key, headers)
    return _with_headers(model, headers)


def _from_config(source: Source, config: str = CONFIG) -> Model:
    model, top, text = read_config(read_table(source, config), source.label(config))
    if declared := read_quantisation(top, text, _side_file(source, top.notes)):
        model = assign_schemes(model, declared.scheme_of)
        model = replace(model, kv_format=declared.kv_format or model.kv_format)
    for field, cause in faults(model):
        fix = "restore the publisher's config.json"
        raise MetError(f"describes a model whose {field} {cause}", file=top.file, fix=fix)
    return replace(model, checkpoint=source.name, notes=tuple(top.notes))


def _side_file(source: Source, notes: list[str]) -> Fields | None:
    if QUANT_CONFIG not in source.sizes:
        return None
    table, label = read_table(source, QUANT_CONFIG), source.label(QUANT_CONFIG)
    if not isinstance(table, dict):
        raise MetError("is not a JSON object", file=label, fix="download it again")
    return Fields(table, label, notes=notes)


def _with_headers(model: Model, headers: Headers) -> Model:
    model = replace(model, notes=model.notes + headers.notes)
    if not headers.tensors:
        return model
    from met.loader.headers import reconcile

    return reconcile(model, headers.tensors)
