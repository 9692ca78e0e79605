"""`met circuit plan`: one step of one deployment, from kernels to time."""

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.commands.plan import document as doc
from met.commands.plan.gather import plan_document
from met.cost.plan_pricing import price_plan
from met.engines.settings import MAX_DRAFT_TOKENS, Settings
from met.errors import MetError, suggest
from met.formats import Mode
from met.hardware.device import Device
from met.planner.deployment import Deployment
from met.planner.plan import DEFAULT_CONTEXT_TOKENS, DEFAULT_ROWS, route_arms, step_of
from met.serving.plan_step import time_plan
from met.timeline.events import Span
from met.timeline.scheduler import step_tree
from met.timeline.stream import Item
from met.workspace import Workspace

_REQUIREMENTS = ("runs", "fits", "native")


class StepChoice(Struct, frozen=True):
    """The step that a plan shows. What is None follows from the rest."""

    mode: Mode | None = None
    rows: int | None = None
    context_tokens: int | None = None


class PlanResult(Struct, frozen=True):
    document: doc.PlanDocument
    items: list[Item]

    def timeline(self) -> Span:
        return step_tree(self.items)


def plan_model(
    workspace: Workspace, model: Model, device: Device, settings: Settings, shown: StepChoice
) -> PlanResult:
    mode, rows, _ = _resolve(shown)
    if mode in ("verify", "draft") and model.draft and not settings.draft_tokens:
        drafts = rows - 1 if mode == "verify" else 1
        settings = replace(settings, draft_tokens=min(max(drafts, 1), MAX_DRAFT_TOKENS))
    return plan_deployment(workspace, workspace.deploy(model, device, settings), shown)


def plan_deployment(workspace: Workspace, deployment: Deployment, shown: StepChoice) -> PlanResult:
    mode, rows, context_tokens = _resolve(shown, deployment.memory.limits.max_model_len)
    plan = deployment.plan(mode, step_of(mode, rows, context_tokens))
    arms = route_arms(plan, deployment.catalog, deployment.settings)
    pricer = workspace.pricer(deployment)
    priced = price_plan(plan, pricer, graph=deployment.replays_graph(mode, plan.step))
    timed = time_plan(priced, deployment, pricer, workspace.serving)
    document = plan_document(workspace, deployment, plan, arms, priced, timed)
    return PlanResult(document, timed.items)


def requirements(given: list[str]) -> list[str]:
    """The checks that `--require` names, with or without commas."""
    names = [name.strip() for each in given for name in each.split(",")]
    for name in names:
        if name not in _REQUIREMENTS:
            fix = suggest(name, _REQUIREMENTS)
            raise MetError(f"{name!r} is not a check", field="--require", fix=fix)
    return names


def unmet(document: doc.PlanDocument, required: list[str]) -> list[str]:
    """What `--require` asked for and the plan does not give, in words."""
    slow = [
        each for each in document.groups if each.execution != "native" and each.op != "quantise"
    ]
    failures = {
        "runs": "" if document.runs else "some op has no kernel",
        "fits": "" if document.memory.fits else "it does not fit",
        "native": ", ".join(dict.fromkeys(f"{each.site} is {each.execution}" for each in slow)),
    }
    return [f"{name}: {failures[name]}" for name in required if failures[name]]


def _resolve(
    shown: StepChoice, max_model_len: int = DEFAULT_CONTEXT_TOKENS
) -> tuple[Mode, int, int]:
    mode, rows, context_tokens = shown.mode or "decode", shown.rows, shown.context_tokens
    if rows is None:
        rows = context_tokens if mode == "prefill" and context_tokens else DEFAULT_ROWS[mode]
    if context_tokens is None:
        context_tokens = rows if mode == "prefill" else min(DEFAULT_CONTEXT_TOKENS, max_model_len)
    if mode == "decode" and rows > 1:
        mode = "multi_seq"
    return mode, rows, context_tokens
