"""Find the launches that a request names, and report on each."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.commands.check.document import DeploymentsDocument, PlacedFinding, ServerCheck
from met.commands.check.judge import Judge, doubt_of
from met.commands.check.mending import mended_line
from met.commands.launch_lines import command_of, is_of, programs_of
from met.engines.launch import Command
from met.engines.load import resolve_engine
from met.errors import MetError
from met.findings import Finding, gravest_first, variable_unset, verdict_of
from met.manifests.read import Source, find_launches, sources_at
from met.manifests.site import Launch
from met.manifests.values import gaps, shown
from met.workspace import Workspace

_LONGEST_LINE = 2000  # Only so much of a line is searched for a flag.


class CheckRequest(Struct, frozen=True):
    paths: tuple[str, ...]
    command: str | None
    device: str | None
    engine: str | None
    env: dict[str, str]
    allow_empty: bool = False


def check_request(request: CheckRequest, workspace: Workspace) -> DeploymentsDocument:
    if not request.paths and request.command is None:
        raise MetError("there is nothing to check", fix="name a file or folder, or give a command")
    checker = _Checker(workspace, request)
    sources = {one.name: one for path in request.paths for one in sources_at(Path(path))}
    if request.command is not None:
        sources["--command"] = Source("--command", request.command, format="line")
    programs = programs_of(checker.engine(request.engine)) if request.engine else {}
    found = find_launches(list(sources.values()), request.env, programs)
    if not (found.launches or request.allow_empty):
        fix = "give a file or a line that runs `vllm serve`, SGLang or `trtllm-serve`"
        names = [*request.paths, *sources]
        nothing = MetError("starts no model server", file=names[0], fix=fix)
        raise found.unread[0] if found.unread else nothing.at(line=int(names[0] in sources))
    # `--engine` leaves other engines' servers alone, unless there are only those.
    overridden = [one for one in found.launches if checker.is_chosen(one)] or found.launches
    chosen = set(map(id, overridden)) if request.engine else set()
    servers = tuple(
        checker.check(launch, sources[launch.site.file].text, is_overridden=id(launch) in chosen)
        for launch in found.launches
    )
    unread = tuple(
        PlacedFinding(
            **asdict(doubt_of("file_unread", "This file may hold a server, but it", error)),
            file=str(error.file),
            line=error.line,
        )
        for error in found.unread
    )
    findings = (*unread, *(finding for server in servers for finding in server.findings))
    return DeploymentsDocument(verdict_of(findings), servers, unread)


class _Checker:
    def __init__(self, workspace: Workspace, request: CheckRequest) -> None:
        self.judge, self.chosen = Judge(workspace, request.device), request.engine or ""
        self.engine = cache(lambda name: next(workspace.engines(name)))
        self.resolve = cache(lambda name, version: resolve_engine(workspace.tree, name, version))

    def is_chosen(self, launch: Launch) -> bool:
        return bool(self.chosen) and is_of(launch, self.engine(self.chosen))

    def check(self, launch: Launch, text: str, *, is_overridden: bool) -> ServerCheck:
        site, stated = launch.site, launch.engine.partition("@")[0]
        name, notes = self.resolve(stated, launch.version)
        engine = self.engine(name)
        notes += () if launch.version else tuple(map(variable_unset, gaps(site.image)))
        if is_overridden and self.chosen != stated:  # A bare name keeps the file's version.
            name, notes = (
                (self.chosen, ()) if "@" in self.chosen else self.resolve(self.chosen, None)
            )
            engine = self.engine(name) if self.is_chosen(launch) else engine
        command = command_of(launch, engine)
        judged = self.judge.judge(launch, command, name)
        findings = gravest_first((*site.findings, *judged.findings, *notes))
        if not (launch.version or site.image or (is_overridden and "@" in self.chosen)):
            findings = self._unpinned(launch, command, findings)
        verdict, line = verdict_of(findings), None
        if verdict == "no" and engine is self.engine(name):
            line, more = mended_line(self.judge, launch, command, engine)
            findings += tuple(more)
        settings = {
            key: value
            for key, value in command.settings.items()
            if value or key in command.spellings
        }
        doubts = " ".join(one.text for one in findings if one.code == "variable_unset")
        return ServerCheck(
            file=site.file,
            line=site.line,
            checkpoint=shown(command.checkpoint) or None,
            engine=name.partition("@")[0],
            engine_version=launch.version,
            device=judged.device,
            gpus=site.gpus,
            replicas=site.replicas,
            settings=settings | ({"dp": command.copies} if command.copies > 1 else {}),
            unresolved=tuple(dict.fromkeys(re.findall(r"\$(\S+)", doubts))),
            verdict=verdict,
            findings=tuple(_placed(finding, launch, command, text) for finding in findings),
            memory=judged.memory,
            command=line,
        )

    def _unpinned(
        self, launch: Launch, command: Command, findings: tuple[Finding, ...]
    ) -> tuple[Finding, ...]:
        """A bare command runs whatever is installed, so what recent versions dispute is a doubt."""
        disputed = [one for one in findings if one.code == "needs_recent_version"]
        fix = "Name the version, as in --engine NAME@VERSION."
        refused = [one for one in command.findings if one.level == "refused"]
        oldest = self.engine(launch.engine).launch.release if refused else None
        if oldest and any(one.code == "flag_unknown" for one in refused):
            for name in reversed(oldest.onwards()):
                if verdict_of(command_of(launch, self.engine(name)).findings) != "no":
                    disputed += refused
                    fix = f"Name the version with --engine, since {name} takes this line."
                    break
        doubts = {one: replace(one, level="unknown", fix=fix) for one in disputed}
        return gravest_first(doubts.get(one, one) for one in findings)


def _placed(finding: Finding, launch: Launch, command: Command, text: str) -> PlacedFinding:
    """Put a finding on the line of the flag or variable that it is about, if the file shows it."""
    flags = [word.partition("=")[0] for word in command.arguments]
    named = re.findall(r"--[\w-]+|\$\w+", finding.text)
    wanted = [word for word in named if word in flags or word.startswith("$")]
    wanted += [flags[place] for place in command.places.get(finding.setting or "", ())]
    line = launch.site.line
    if wanted and finding.level in ("refused", "unknown"):
        # A chart spells `--max-model-len` as `maxModelLen`.
        name = "[-_]?".join(map(re.escape, re.split("[-_]", wanted[0].lstrip("-$"))))
        pattern = re.compile(rf"[^#]*?(?<![a-z]){name}\b", re.IGNORECASE)
        lines = enumerate(text.split("\n"), 1)
        rows = [row for row, written in lines if pattern.match(written[:_LONGEST_LINE])]
        line = next((row for row in rows if row >= line), rows[-1] if rows else line)
    values: dict[str, Any] = asdict(finding) | {"text": shown(finding.text)}
    return PlacedFinding(**values, file=launch.site.file, line=line)
