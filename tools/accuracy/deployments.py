"""How often `met check` is right about public launches, and about vLLM's own recipes.

`python -m tools.accuracy.deployments` lists every miss with its findings.
"""

import csv
import tomllib
from functools import cache

from msgspec import Struct

from met.commands.check.build import CheckRequest, check_request
from met.commands.check.document import ServerCheck
from met.engines.releases import version_key
from met.render.text import markdown_table
from met.tree import Tree
from met.workspace import Workspace
from tools.bench.harness import SHARED


class Outcome(Struct, frozen=True):
    name: str
    command: str
    server: ServerCheck
    starts: bool = True
    cause_words: tuple[str, ...] = ()
    version_bound: bool = False

    @property
    def is_wrong(self) -> bool:
        return self.server.verdict == ("no" if self.starts else "yes")

    def names_cause(self, *levels: str) -> bool:
        """Whether the text of a finding of these levels holds a word of the real cause."""
        texts = [one.text for one in self.server.findings if one.level in levels]
        return any(word.lower() in " ".join(texts).lower() for word in self.cause_words)


@cache
def _workspace() -> Workspace:
    return Workspace(Tree(), checkpoints=SHARED / "checkpoints")


def checked(command: str, device: str, engine: str | None = None) -> ServerCheck:
    request = CheckRequest((), command, device, engine, {})
    return check_request(request, _workspace()).servers[0]


@cache
def starts(versions: bool = True) -> list[Outcome]:
    """Each report, on its own version or with none named.

    The reports that show no number are dated August 2026 or earlier, so they take the engine's
    older rules, which a bare name stands for outside `met check`.
    """
    outcomes = []
    for case in tomllib.loads((SHARED / "deployments/starts.toml").read_text())["case"]:
        name, version = case["engine"], case["engine_version"]
        own = f"{name}@{version}" if version_key(version) else next(_workspace().engines(name)).name
        server = checked(case["command"], case["device"], own if versions else None)
        facts = case["starts"], tuple(case.get("cause_words", ())), "version_bound" in case
        outcomes.append(Outcome(case["id"], case["command"], server, *facts))
    return outcomes


@cache
def recipes(engine: str | None = None) -> list[Outcome]:
    with (SHARED / "deployments/recipes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        Outcome(row["model"], row["command"], checked(row["command"], row["device"], engine))
        for row in rows
    ]


def figures(outcomes: list[Outcome]) -> dict[str, int]:
    failures = [one for one in outcomes if not one.starts]
    return {
        "launches": len(outcomes),
        "right": sum(one.server.verdict != "unknown" and not one.is_wrong for one in outcomes),
        "wrong": sum(one.is_wrong for one in outcomes),
        "unknown": sum(one.server.verdict == "unknown" for one in outcomes),
        "failures": len(failures),
        "refused_for_it": sum(one.names_cause("refused") for one in failures),
        "named": sum(one.names_cause("refused", "unknown") for one in failures),
    }


def lasting(outcomes: list[Outcome]) -> list[Outcome]:
    return [one for one in outcomes if not one.version_bound]


def section() -> str:
    bound = [one for one in starts() if one.version_bound]
    groups = {
        "Reports, each on its own version": lasting(starts()),
        "Reports, with no version named": lasting(starts(versions=False)),
        "Reports whose outcome belongs to one version": bound,
        "Recipes, with no version named": recipes(),
        "Recipes, all on vLLM 0.35": recipes("vllm@0.35"),
    }
    header = ("Launches", "Count", "Right", "Wrong", "Unknown", "Failures")
    header += ("Refused for their cause", "Cause named")
    rows = [(name, *map(str, figures(outcomes).values())) for name, outcomes in groups.items()]
    return markdown_table(header, rows)


def _print_misses() -> None:
    for outcome in (*starts(), *recipes()):
        server = outcome.server
        if not (server.verdict == "yes" if outcome.starts else outcome.names_cause("refused")):
            print(f"{outcome.name} on {server.device}: {server.verdict}\n  {outcome.command}")
            for finding in server.findings:
                if finding.level in ("refused", "unknown"):
                    print(f"    {finding.level}: {finding.text}")


if __name__ == "__main__":
    _print_misses()
