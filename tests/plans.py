"""Plan in this process, through one shared workspace."""

from functools import cache

from met.commands import launch_lines
from met.commands.plan.build import StepChoice, plan_model
from met.engines.settings import Settings
from met.tree import Tree
from met.workspace import Subject, Workspace

QWEN_27B = "unsloth/Qwen3.8-27B-NVFP4"
QWEN_35B_FP8 = "Qwen/Qwen3.6-35B-A3B-FP8"
QWEN_35B_NVFP4 = "nvidia/Qwen3.6-35B-A3B-NVFP4"
LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
GIB = 2**30


@cache
def workspace(tree=None):
    return Workspace(Tree(tree))


def planned(checkpoint, device, mode=None, rows=None, context=None, tree=None, **settings):
    subject = Subject(workspace(tree), str(checkpoint), Settings(**settings))
    return plan_model(subject, device, StepChoice(mode, rows, context))


def read_line(line):
    return launch_lines.read_line(line, workspace(), None)


def plan(*arguments, **settings):
    return planned(*arguments, **settings).document


def stored_as(document, element):
    groups = [each for each in document.groups if each.weight_format.startswith(element)]
    assert groups, f"no {element} layer"
    return groups
