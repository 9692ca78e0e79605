"""The record that `met check` prints."""

from typing import Any

from msgspec import Struct

from met.commands.plan.document import Memory
from met.findings import Finding, Verdict


class PlacedFinding(Finding, frozen=True):
    file: str = ""
    line: int | None = None


class ServerCheck(Struct, frozen=True, kw_only=True):
    file: str
    line: int
    checkpoint: str | None
    engine: str
    engine_version: str | None  # This is as the file states it.
    device: str | None
    gpus: int | None  # These are the GPUs that the file gives one replica.
    replicas: int | None
    settings: dict[str, Any]  # Only the settings that the file states are here.
    unresolved: tuple[str, ...]  # The variables without which there is no verdict.
    verdict: Verdict
    findings: tuple[PlacedFinding, ...]
    memory: Memory | None
    command: str | None  # After a `no`, this is the user's own line with the mend applied.


class DeploymentsDocument(Struct, frozen=True):
    verdict: Verdict
    servers: tuple[ServerCheck, ...]
    findings: tuple[PlacedFinding, ...] = ()  # Files in a folder that could not be read.
