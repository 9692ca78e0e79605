"""Memory against what engines logged."""

from statistics import median

from met.render.text import markdown_table
from met.tree import Tree
from met.workspace import Workspace
from tools.calibration.memory import GIB, left_out_errors_gib, logs
from tools.field_cases import field_cases


def section() -> str:
    workspace, left_out = Workspace(Tree()), left_out_errors_gib(logs())
    rows, cache_errors = [], []
    for case in field_cases().values():
        facts = case.facts
        if not (case.recent and "weights_gib" in facts):
            continue
        stage = case.deploy(workspace).memory.fullest
        weights, cache = stage.weights_bytes / GIB, stage.cache_bytes / GIB
        row = [
            case.id,
            facts["weights_gib"],
            f"{weights / facts['weights_gib'] - 1:+.1%}",
            "-",
            "-",
        ]
        if "kv_gib" in facts:
            cache_errors.append(abs(cache - facts["kv_gib"]))
            row[3:] = facts["kv_gib"], f"{cache - facts['kv_gib']:+.2f}"
        rows.append([*row, f"{-left_out[case.id]:+.2f}" if case.id in left_out else "-"])
    header = ("Case", "Weights, GiB", "Error", "Cache, GiB", "Error, GiB", "Left out, GiB")
    unseen = [abs(error) for error in left_out.values()]
    gemma = field_cases()["calc-sliding-gemma3-1b"]
    request_mib = gemma.deploy(workspace).memory.request_bytes / 2**20
    return (
        f"{markdown_table(header, rows)}\n"
        f"The median cache error is {median(cache_errors):.2f} GiB. Leaving one model out, the "
        f"overhead is off by\n{median(unseen):.2f} GiB at the median and {max(unseen):.2f} at "
        f"worst. For `{gemma.id}`, one request needs\n{request_mib:.0f} MiB here and "
        f"{gemma.facts['kv_needed_mib']} MiB in the report."
    )
