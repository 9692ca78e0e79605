"""Test a deployment against its engine's `[[refusal]]` entries."""

from collections.abc import Iterator
from string import Template

from met.engines.facts import Facts, device_facts
from met.engines.refusals import Refusal
from met.engines.settings import SETTINGS
from met.findings import Finding
from met.formats import parse_format
from met.planner.deployment import Deployment


def refusals_of(deployment: Deployment) -> Iterator[tuple[Refusal, Finding]]:
    facts = _facts(deployment)
    words = {name: f"{one:,}" if type(one) is int else one for name, one in facts.items()}
    for refusal in deployment.catalog.refusals:
        if refusal.holds(facts):
            entry = refusal.entry
            text, fix = (Template(one).safe_substitute(words) for one in (entry.text, entry.fix))
            code = entry.id.partition(".")[0]
            yield refusal, Finding(code, entry.level, text, fix or None, entry.setting or None)


def _facts(deployment: Deployment) -> Facts:
    circuit, settings, limits = deployment.circuit, deployment.settings, deployment.memory.limits
    model, given = circuit.model, settings.changed()
    facts = device_facts(deployment.device, deployment.catalog.device_class)
    for name, setting in SETTINGS.items():
        value = getattr(settings, name) or setting.kind()
        facts[name] = int(value) if setting.kind is float else value
    schemes = {stored.scheme for stored in model.stored}
    return facts | {
        "engine": deployment.catalog.engine,
        "given": frozenset(given),
        "turned_off": frozenset(name for name, value in given.items() if value is False),
        "utilization_permille": round(1000 * limits.utilization),
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "dtype": model.dtype,
        "model_type": model.model_type,
        "architecture": model.architecture,
        "op": frozenset(node.op.kind for block in circuit.running() for node in block.nodes),
        "dialect": frozenset(scheme.dialect for scheme in schemes),
        "weight": frozenset(str(parse_format(scheme.weight)) for scheme in schemes),
        "kv_format": circuit.kv_format,
        "model_tokens": model.max_tokens,
        "hybrid": any(stage.pool.recurrent for stage in deployment.memory.stages),
        "multimodal": bool(model.towers),
    }
