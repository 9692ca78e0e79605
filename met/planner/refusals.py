"""Test a deployment against its engine's `[[refusal]]` entries."""

from collections.abc import Iterator
from string import Template
from typing import Any

from met.circuit.build import mixers
from met.engines.facts import Facts, device_facts
from met.engines.settings import SETTINGS
from met.findings import Finding
from met.formats import parse_format
from met.planner.cache import state_mode
from met.planner.deployment import Deployment
from met.planner.limits import is_hybrid, whole_item_tokens
from met.planner.loading import draft_method


def refusals_of(deployment: Deployment) -> Iterator[tuple[Finding, list[dict[str, Any]]]]:
    """Each refusal that holds, with the changes of settings that may mend it."""
    facts = _facts(deployment)
    for entry in (one.entry for one in deployment.catalog.refusals if one.holds(facts)):
        words = {name: f"{one:,}" if type(one) is int else one for name, one in facts.items()}
        # A fix names a value to type, so its numbers have no separators.
        text, fix = (
            Template(entry.text).safe_substitute(words),
            Template(entry.fix).safe_substitute(facts),
        )
        values = {f"${name}": value for name, value in facts.items()}
        ways = [
            {name: None if new == "" else values.get(new, new) for name, new in way.items()}
            for way in entry.mend
        ]
        code = entry.id.partition(".")[0]
        yield Finding(code, entry.level, text, fix or None, entry.setting or None), ways


def _facts(deployment: Deployment) -> Facts:
    circuit, settings, limits = deployment.circuit, deployment.settings, deployment.memory.limits
    model, given = circuit.model, settings.changed()
    facts = device_facts(deployment.device, deployment.catalog.device_class)
    for name, setting in SETTINGS.items():
        value = getattr(settings, name) or setting.kind()
        value = int(value) if setting.kind is float else value
        facts[name] = value.lower() if isinstance(value, str) else value
    fullest = deployment.memory.fullest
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
        "op": frozenset(node.op.kind for node in circuit.nodes()),
        "dialect": frozenset(scheme.dialect for scheme in schemes),
        "weight": frozenset(str(parse_format(scheme.weight)) for scheme in schemes),
        "checkpoint_dialect": frozenset(one.dialect for one in schemes) - {"none"} or "",
        "kv_format": circuit.kv_format,
        "model_tokens": model.max_tokens,
        "draft_method": draft_method(settings) if settings.draft_tokens else "",
        "hybrid": is_hybrid(model),
        "windowed": any(getattr(one, "window", 0) for one in mixers(model)),
        "multimodal": bool(model.towers),
        "pooling": model.pooling,
        "overflows_fp16": model.overflows_fp16,
        "vocab": model.vocab,
        "verified_tokens": limits.max_num_seqs * (1 + settings.draft_tokens),
        "draft_head": model.draft is not None,
        "drafter_vocab": drafter.vocab if (drafter := deployment.drafter.model) else 0,
        "state_mode": state_mode(deployment, limits),
        "block_tokens": deployment.memory.fullest.pool.block_tokens,
        "item_tokens": whole_item_tokens(deployment),
        "cache_per_weights_permille": 1000 * fullest.cache_bytes // max(fullest.weights_bytes, 1),
        "unbudgeted_mib": int((1 - limits.utilization) * deployment.device.memory_mib),
    }
