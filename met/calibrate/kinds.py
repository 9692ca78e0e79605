"""What a kind of timing table must offer to `met cost`."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct

from met.calibrate.outcomes import Fitted, Prediction, Score
from met.hardware.registry import Registry
from met.measurements.timings import Sheet
from met.progress import Progress
from met.tree import Tree


class Setting(Struct, frozen=True):
    tree: Tree
    registry: Registry
    alpha: float
    checkpoints: Path | None  # a folder of configs, for tables that name models
    progress: Progress


class TableKind(Protocol):
    columns: frozenset[str]  # every name that its tables use

    def claims(self, sheet: Sheet) -> bool: ...

    def predict(self, sheet: Sheet, setting: Setting) -> Prediction: ...

    def score(self, sheets: list[Sheet], setting: Setting) -> list[Score]: ...

    def fit(self, sheets: list[Sheet], folder: Path, setting: Setting) -> list[tuple[Fitted, str]]:
        """Each file for `folder`, with its text. Nothing is written until all have been fitted."""
