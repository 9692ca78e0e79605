"""What the engine's own release says of a model and its settings, and the line that serves them."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.engines.options import Launch
from met.engines.releases import Release
from met.engines.settings import Settings
from met.findings import Finding
from met.planner.deployment import Deployment


def launch_line(
    deployment: Deployment, stored: Model, checkpoint: str, revision: str | None = None
) -> str:
    """A line that holds all that the plan assumed. `stored` is the model before any what-if.

    There is none if the what-if needs another checkpoint, since the line would load this one.
    """
    launch, settings = deployment.catalog.launch, deployment.settings
    if settings.weights:
        method = launch.values.get("weights", {}).get(settings.weights)
        if stored.stored or not method:
            return ""
        settings = replace(settings, quantization=method)
    if settings.trust_remote_code is None and stored.remote_model_type:
        settings = replace(settings, trust_remote_code=True)
    return launch.line(checkpoint, settings, revision)


def release_findings(launch: Launch, model: Model, settings: Settings) -> Iterator[Finding]:
    yield from _version(launch)
    if release := launch.release:
        yield from _architecture(launch, release, model, settings)
        yield from _remote_code(launch, release, model, settings)
        for name, value in settings.changed().items():
            is_named = isinstance(value, str) or name == "max_lora_rank"
            if is_named and (
                finding := launch.objection(launch.flag(name), launch.theirs(name, value))
            ):
                yield replace(finding, setting=name)


def _version(launch: Launch) -> Iterator[Finding]:
    release, name = launch.release, launch.release_name.replace("@", " ")
    if release and release.is_too_old:
        text = f"{name} is older than every version that met has read, so it may lack this model."
        fix = f"Use {launch.rules_name}, or check the launch on a GPU."
        yield Finding("version_unknown", "unknown", text, fix)
    elif launch.rules_name:
        text = (
            f"met has no rules of its own for {name}, and takes the nearest: {launch.rules_name}."
        )
        if release:
            text += f" Flags and architectures are those of {' and '.join(release.read)}."
        yield Finding("version_nearest", "assumed", text)


def _architecture(
    launch: Launch, release: Release, model: Model, settings: Settings
) -> Iterator[Finding]:
    name, listed = model.architecture, release.table("architectures")
    # vLLM makes a pooling model, such as XForSequenceClassification, from the class that X has.
    causal = re.sub(r"(For\w+Classification|ForRewardModeling|Model)$", "ForCausalLM", name)
    if name not in listed and causal in listed and launch.options.get("convert"):
        name = causal
    if not name or "architectures" in (settings.hf_overrides or ""):
        return
    if listed.get(name) == "removed" or release.lacks("architectures", name):
        yield _unlisted(launch, release, model)
        return
    asked = {"pp": settings.pp > 1, "enable_lora": settings.enable_lora}
    for setting, feature in (("pp", "pipeline stages"), ("enable_lora", "LoRA adapters")):
        if asked[setting] and setting.removeprefix("enable_") not in listed[name].split():
            cause, fix = f"its {name} takes no {feature}", f"Remove {launch.flag(setting)}."
            yield replace(launch.refusal("feature_unsupported", cause, fix), setting=setting)


def _unlisted(launch: Launch, release: Release, model: Model) -> Finding:
    """The engine stops, unless it has some other way to a class for the model."""
    name, listed = model.architecture, release.table("architectures")
    family = name.partition("For")[0]
    kin = [one for one in listed if one.startswith(family) and listed[one] != "removed"]
    in_library = release.table("model_types").get(model.model_type) == "transformers"
    cause, is_sure = f"it does not list the architecture {name}", False
    if name in kin:
        cause = f"only a version near it lists the architecture {name}"
    elif "transformers_backend" in release.table("traits") and (
        in_library or model.remote_model_type
    ):
        cause += ", and tries its Transformers backend, which met does not model"
    elif kin:  # The engines rename some families' architectures as they read the config.
        cause += f", though it lists {max(kin, key=len)}"
    else:
        is_sure = release.is_bounded and not launch.is_fork
    fix = f"Use a version of {release.engine} that lists it."
    return launch.refusal("architecture_unlisted", cause, fix, "refused" if is_sure else "unknown")


def _remote_code(
    launch: Launch, release: Release, model: Model, settings: Settings
) -> Iterator[Finding]:
    is_untrusted = settings.trust_remote_code is False and model.remote_model_type
    if is_untrusted and (level := release.lacks("model_types", model.remote_model_type)):
        cause = f"only the checkpoint's own code defines its type, {model.remote_model_type}"
        fix = f"Add {launch.flag('trust_remote_code')}, if you trust that code."
        finding = launch.refusal("remote_code_untrusted", cause, fix, level)
        yield replace(finding, setting="trust_remote_code")
