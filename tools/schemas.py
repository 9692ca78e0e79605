"""Write the JSON Schema of each command's JSON output: `python -m tools.schemas`."""

import json
from pathlib import Path
from typing import Any, get_args

import msgspec

from met.commands.check.document import DeploymentsDocument
from met.commands.cost.command import FitDocument, PredictionDocument, ScoreDocument
from met.commands.device import DeviceDocument, DevicesDocument
from met.commands.diagnose.document import DiagnoseDocument
from met.commands.diff import PlanDiff
from met.commands.estimate.document import EstimateDocument, SweepDocument
from met.commands.kernels.check import CheckDocument
from met.commands.kernels.scan_document import ScanDocument
from met.commands.matrix.command import MatrixDocument
from met.commands.measure import MeasureDocument
from met.commands.model.pins import ModelsDocument
from met.commands.model.show import ModelDocument
from met.commands.plan.document import PlanDocument
from met.commands.run.build import RunDocument
from met.commands.run.quality import QualityDocument
from met.commands.search.document import SearchDocument
from met.commands.sim.ranking import RankingDocument
from met.commands.sim.report import SimDocument
from met.files import write_text
from met.render.text import SCHEMA

FOLDER = Path(__file__).resolve().parents[1] / "met" / "schemas"
DOCUMENTS = {
    "check": DeploymentsDocument,
    "circuit plan": PlanDocument,
    "diagnose": DiagnoseDocument,
    "circuit estimate": EstimateDocument | SweepDocument,
    "circuit search": SearchDocument,
    "circuit matrix": MatrixDocument,
    "circuit diff": PlanDiff,
    "circuit run": RunDocument | QualityDocument,
    "sim": SimDocument | RankingDocument | FitDocument,
    "cost fit": FitDocument,
    "cost predict": PredictionDocument,
    "cost score": ScoreDocument,
    "device list": DevicesDocument,
    "device show": DeviceDocument,
    "device measure": MeasureDocument,
    "kernels check": CheckDocument,
    "kernels scan": ScanDocument,
    "model list": ModelsDocument,
    "model show": ModelDocument,
}


def schema_path(command: str) -> Path:
    return FOLDER / f"{command.replace(' ', '-')}.json"


def schema_text(command: str) -> str:
    records = get_args(DOCUMENTS[command]) or (DOCUMENTS[command],)
    references, definitions = msgspec.json.schema_components(records)
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"met {command} --format json",
        "type": "object",
        "properties": {"schema": {"const": SCHEMA}},
        "required": ["schema"],
        **(references[0] if len(references) == 1 else {"oneOf": references}),
        "$defs": {name: _as_written(record) for name, record in definitions.items()},
    }
    return json.dumps(schema, indent=2) + "\n"


def _as_written(record: dict[str, Any]) -> dict[str, Any]:
    """msgspec describes what it would read. Output has every default, and may gain keys."""
    properties = record["properties"]
    written = {key: value for key, value in record.items() if key != "additionalProperties"}
    written["required"] = [
        name for name, spec in properties.items() if name in record["required"] or "default" in spec
    ]
    written["properties"] = {
        name: {key: value for key, value in spec.items() if key != "default"}
        for name, spec in properties.items()
    }
    return written


def main() -> None:
    for command in DOCUMENTS:
        write_text(schema_path(command), schema_text(command))


if __name__ == "__main__":
    main()
