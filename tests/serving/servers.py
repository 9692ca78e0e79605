"""Servers that the serving tests share, built through one workspace."""

from met.commands.estimate.loads import settings_for
from met.cost.plan_pricing import price_plan
from met.engines.settings import Settings
from met.planner.plan import step_of
from met.serving.estimator import Estimator
from met.serving.load import Load
from met.serving.plan_step import time_plan
from met.tree import Tree
from met.workspace import Workspace

DENSE, ROUTED = "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-30B-A3B"
LOAD = Load(2048, 256, 16)
WORKSPACE = Workspace(Tree())
SETUPS = [
    (DENSE, "h100-sxm", {"tp": 2}),
    (DENSE, "b200", {}),
    ("Qwen/Qwen3-0.6B", "rtx-4090", {}),
    ("Qwen/Qwen3-32B-AWQ", "a100-sxm-80", {}),
    (ROUTED, "h200-sxm", {"engine": "sglang", "dp": 2, "expert_parallel": True}),
    ("deepseek-ai/DeepSeek-R1", "b200", {"engine": "trtllm", "tp": 8}),
    ("nvidia/Qwen3.6-35B-A3B-NVFP4", "rtx-pro-6000", {}),
]


def serve(checkpoint=DENSE, device="h100-sxm", load=LOAD, workspace=WORKSPACE, **flags):
    settings = Settings(**flags)
    model, gpu = workspace.model(checkpoint, settings), workspace.registry.device(device)
    return workspace.server(workspace.deploy(model, gpu, settings_for(settings, load, model)))


def estimate(load=LOAD, **flags):
    return Estimator(serve(load=load, **flags)).estimate(load)


def plan_time(deployment, mode, rows, context_tokens):
    plan, pricer = (
        deployment.plan(mode, step_of(mode, rows, context_tokens)),
        WORKSPACE.pricer(deployment),
    )
    priced = price_plan(plan, pricer, graph=deployment.replays_graph(mode, plan.step))
    return time_plan(priced, deployment, pricer, WORKSPACE.serving)
