"""The engine logs of `reference/field_cases.toml`, as deployments."""

import re
import tomllib
from dataclasses import dataclass

from met.engines.settings import Settings
from met.planner.deployment import Deployment
from met.workspace import Workspace
from tools.bench.harness import SHARED

# Where a source names only the chip, its figures leave room for just the 80 GB part.
_DEVICES = {"H100": "h100-sxm", "A100": "a100-sxm-80", "compute capability 7.5": "t4"}
_SETTINGS = Settings.__struct_fields__


@dataclass(frozen=True)
class Case:
    id: str
    facts: dict

    @property
    def folder(self) -> str:
        return str(SHARED / "checkpoints" / self.facts["checkpoint"])

    @property
    def device(self) -> str:
        return self.facts.get("device") or _DEVICES.get(self.facts.get("gpu"), "h100-sxm")

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.facts.get("engine_version", "0"))[:2]))

    @property
    def recent(self) -> bool:
        return self.version >= (0, 19)

    @property
    def settings(self) -> dict:
        return {key: value for key, value in self.facts.items() if key in _SETTINGS}

    def deploy(self, workspace: Workspace) -> Deployment:
        settings = Settings(**self.settings)
        model = workspace.model(self.folder, settings)
        return workspace.deploy(model, workspace.registry.device(self.device), settings)


def field_cases() -> dict[str, Case]:
    table = tomllib.loads((SHARED / "reference" / "field_cases.toml").read_text())
    return {each["id"]: Case(each["id"], each) for each in table["case"]}
