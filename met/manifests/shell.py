"""Follow a shell script to the commands that it would run, with no arguments given.

Where only a run would decide a test, every branch is followed, and a variable on which the
branches disagree becomes a gap.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile

import tree_sitter_bash
from msgspec.structs import replace
from tree_sitter import Language, Node, Parser

from met.errors import MetError
from met.findings import Finding
from met.manifests.shell_words import Expander, Truth, Variables, both, source
from met.manifests.site import Run, Site
from met.manifests.values import GAP, count, opaque, pinned_versions, within_limit
from met.secrets import is_secret

# A comment in backticks is a common way to annotate a long command, and the parser trips on it.
_INLINE_COMMENT = re.compile(r"`#[^`\n]*`")
_PLACEHOLDER = re.compile(r"(?<=[ =:/])<([A-Za-z](?:[\w /.-]{0,60}\w)?)>")
_SPOILT_CONTINUATION = re.compile(r"\\[ \t]+\n")


class _Leaves(Exception):
    """The script reached `exit`, `return`, `break` or `continue`."""


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def follow_script(text: str, site: Site, run: Run, arguments: Sequence[str] = ()) -> None:
    """Call `run` for each command. `site.line` is the line of the script's first character."""
    before = len(site.reading.launches)
    # A script that launches nothing as it stands may do so with arguments, or when it is sourced.
    for explores in (False, True):
        shell = _Shell(site, run, arguments, explores)
        shell.script(text)
        for name in list(shell.functions) if explores else ():
            if name not in shell.called:
                shell.call(name, [])
        if len(site.reading.launches) > before:
            return


class _Shell(Expander):
    def __init__(self, site: Site, run: Run, arguments: Sequence[str], explores: bool) -> None:
        variables = {name: [value] for name, value in site.environment.items()}
        super().__init__(
            {"HOME": ["~"], "PWD": ["."], **variables, "@": list(arguments)}, site.reading
        )
        self.site = replace(site, texts=dict(site.texts), versions=dict(site.versions))
        self.run, self.explores = run, explores
        self.exported, self.exports_all = set(site.environment), False
        self.functions: dict[str, Node] = {}
        self.called: set[str] = set()
        self.calling: list[str] = []
        self.locals: list[Variables] = []
        self.spoilt_rows: list[int] = []
        self.redirects: dict[int, list[Node]] = {}  # The key is where their command ends.

    def script(self, text: str) -> None:
        rows = enumerate(text.splitlines(keepends=True))
        self.spoilt_rows = [row for row, line in rows if _SPOILT_CONTINUATION.search(line[-200:])]
        text = re.sub(r"(?m)^(.*\\)[ \t]+$", r"\1", _INLINE_COMMENT.sub("", text))
        text = _PLACEHOLDER.sub(lambda found: opaque(re.sub(r"\W", "_", found[1])), text)
        root = _parser().parse(text.encode("utf-8", "replace") + b"\n").root_node
        for node in _faults(root):
            self._refuse_if_launching(node)
        with suppress(_Leaves):
            self._all(root.named_children)

    def _refuse_if_launching(self, fault: Node) -> None:
        """The parser rejects some valid scripts, so a fault counts only where it meets a launch."""
        before = fault.parent if fault.is_missing else fault.prev_named_sibling
        joined = before and before.end_point.row >= fault.start_point.row
        near = source(fault) + source(before if joined else None)
        if fault.parent and fault.parent.type in ("command", "concatenation", "string"):
            near += source(fault.parent)
        if any(" ".join(program) in near for program in self.reading.programs):
            line = self.site.line_at(fault.start_point.row)
            fix = "look there for an unclosed quote, bracket or block"
            raise MetError("is not valid shell", line=line, fix=fix)

    def _all(self, nodes: Sequence[Node]) -> Truth:
        truths = [self._statement(node) for node in nodes if node.type != "comment"]
        return truths[-1] if truths else True

    def _statement(self, node: Node) -> Truth:
        self.reading.step()
        parts, part = node.named_children, node.child_by_field_name
        match node.type:
            case "command":
                return self._command(node)
            case "redirected_statement":
                # The parser gives a whole list the redirections of its last command.
                self.redirects[parts[0].end_byte] = parts[1:]
                return self._statement(parts[0])
            case "variable_assignment":
                self._assign(node)
                return None if "$(" in source(node) else True
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for name in parts:
                    self.variables.pop(source(name).replace("@", ""), None)
            case "function_definition":
                self.functions[source(part("name"))] = part("body") or node
            case "test_command":
                return self.test(node)
            case "compound_statement" if source(node.child(0)) == "((":
                return None if (number := self.number(node)) is None else bool(number)
            case "negated_command":
                return None if (truth := self._all(parts)) is None else not truth
            case "list":
                sign = next(child.type for child in node.children if child.type in ("&&", "||"))
                left = self._condition(parts[:1])
                follows = None if left is None else left == (sign == "&&")
                return both(sign, left, self._choose([(follows, parts[1:])]))
            case "if_statement":
                self._choose(self._if_arms(node))
            case "case_statement":
                self._choose(self._case_arms(node))
            case "for_statement":
                values = node.children_by_field_name("value")
                for value in self.fields(values) if values else self.variables["@"]:
                    self.variables[source(part("variable"))] = [value]
                    self._choose([(True, parts[-1:])])
            case "while_statement":
                truth = self._condition(parts[:-1])
                self._choose([(truth if source(node.child(0)) == "while" else None, parts[-1:])])
            case "c_style_for_statement":
                self._choose([(None, parts[-1:])])
            case "subshell":
                saved = dict(self.variables)
                self._choose([(True, parts)])
                self.variables = saved
            case _:
                self._all(parts)
        return None

    def _condition(self, nodes: Sequence[Node]) -> Truth:
        self.doubts = []
        truth = self._all(nodes)
        return None if self.explores else truth

    def _if_arms(self, node: Node) -> Iterator[tuple[Truth, list[Node]]]:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        for clause in (node, *clauses):
            children = [child for child in clause.children if child not in clauses]
            then = next((i for i, child in enumerate(children) if child.type == "then"), 0)
            tests, body = (
                [n for n in part if n.is_named] for part in (children[:then], children[then:])
            )
            yield self._condition(tests) if tests else True, body

    def _case_arms(self, node: Node) -> Iterator[tuple[Truth, list[Node]]]:
        value, self.doubts = self.value(node.child_by_field_name("value")), []
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            truths = {self.matches(value, self.value(pattern)) for pattern in patterns}
            truth = None if self.explores else True in truths or (None if None in truths else False)
            yield truth, [child for child in item.named_children if child not in patterns]

    def _choose(self, arms: Iterable[tuple[Truth, Sequence[Node]]]) -> Truth:
        """Follow each arm that may be taken, and keep what all of them agree on."""
        outcomes: list[Variables] = []
        doubts: list[str] = []
        result: Truth = None
        for truth, body in arms:
            if truth is False:
                continue
            doubts += self.doubts if truth is None else []
            before, self.variables = self.variables, dict(self.variables)
            self.reading.step(len(before) // 50)
            try:
                result = self._all(body)
                outcomes.append(self.variables)
            except _Leaves:  # An arm that leaves is taken for a guard, which a real run passes.
                result = None
            self.variables = before
            if truth:
                break
        else:
            outcomes.append(self.variables)
        self.variables = _agreed(outcomes or [self.variables], doubts)
        return result

    def _assign(self, node: Node) -> None:
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, indexed, _ = source(target).partition("[")
        old = self.variables.get(name, []) if source(node.child(1)) == "+=" else []
        if indexed:
            self.variables[re.sub("[\"']", "", source(target))] = [self.value(value)]
            items = [opaque(name)]
        elif value and value.type == "array":
            items = old + self.fields(value.named_children)
            pairs = filter(None, (re.fullmatch(r"(\[.*?\])=(.*)", item) for item in items))
            self.variables |= {name + pair[1]: [pair[2]] for pair in pairs}
        else:
            # A command's output goes by the name of the variable that holds it.
            text = GAP.sub(lambda gap: opaque(name) if "$" in gap[1] else gap[0], self.value(value))
            given = self.reading.given.get(name) if text == opaque(name) else None
            items = ["".join(old[:1]) + (text if given is None else given)]
        within_limit(" ".join(items))
        self.variables[name] = items
        if self.exports_all:
            self.exported.add(name)

    def _declare(self, node: Node) -> None:
        keyword = source(node.child(0))
        for child in node.named_children:
            name = re.split(r"\+?=", source(child))[0]
            if keyword == "local" and self.locals:
                self.locals[-1].setdefault(name, self.variables.get(name, []))
            if child.type == "variable_assignment":
                self._assign(child)
            if keyword == "export" or "-x" in map(source, node.named_children):
                self.exported.add(name)

    def output(self, node: Node) -> str:
        """`echo` and `cat` of a here-document print what the script itself says."""
        inner = node.named_children[0] if node.named_child_count == 1 else node
        if inner.type == "command" and re.match(r"echo [^-]", source(inner)):
            return " ".join(self.fields(inner.children_by_field_name("argument")))
        if re.match(r"cat *<<-? *\S+\n", source(inner)):
            return self._heredoc(inner.named_children[-1]).rstrip("\n")
        return super().output(node)

    def _write(self, node: Node, redirects: list[Node]) -> None:
        """Keep the text that a command writes to a file, or hands to a shell or to kubectl."""
        heredoc = next((part for part in redirects if part.type == "heredoc_redirect"), None)
        if heredoc is None and not source(node).startswith("echo "):
            return
        parts = [node, *redirects, *(heredoc.named_children if heredoc else ())]
        commands = " ".join(source(part) for part in parts if not part.type.startswith("heredoc"))
        words = self.fields(node.children_by_field_name("argument"))
        text = self._heredoc(heredoc) if heredoc else " ".join(words) + "\n"
        if heredoc and re.search(r"(^| )(bash|sh|ssh|sbatch)\b", commands):
            self.run(["sh", "-c", text], self._site(heredoc, {}, below=1))
        elif heredoc and re.search(r"(?m)^(apiVersion:|services:|\[Service\])", text):
            self.reading.embedded.append((text, self._site(heredoc, {}, below=1)))
        target = next(
            filter(None, (part.child_by_field_name("destination") for part in parts)), None
        )
        tee = re.search(r"\btee +(?:-a +)?(\S+)", commands)
        if path := tee[1].strip("\"'") if tee else self.value(target):
            path = posixpath.normpath(path)
            earlier = self.site.texts.get(path, "") if re.search(">>|tee -a", commands) else ""
            self.site.texts[path] = within_limit(earlier + text)

    def _heredoc(self, node: Node) -> str:
        parts = {child.type: child for child in node.children}
        body = parts.get("heredoc_body")
        is_literal = re.search(r"['\"\\]", source(parts.get("heredoc_start")))
        text = source(body) if is_literal else self.value(body)
        if "<<-" in parts:
            return re.sub(r"(?m)^\t+", "", text)
        # The parser leaves out the first line's indentation.
        return " " * (body.start_point.column if body else 0) + text

    def _command(self, node: Node) -> Truth:
        redirects = self.redirects.pop(node.end_byte, [])
        self._write(node, redirects)
        # The parser takes the words after a redirection's file for more files.
        later = [
            word for one in redirects for word in one.children_by_field_name("destination")[1:]
        ]
        name = node.children_by_field_name("name")
        words = self.fields([*name, *node.children_by_field_name("argument"), *later])
        own = {
            source(child.child_by_field_name("name")): self.value(
                child.child_by_field_name("value")
            )
            for child in node.children
            if child.type == "variable_assignment"
        }
        self.site.versions.update(pinned_versions(words))
        match words:
            case [function, *arguments] if function in self.functions:
                self.variables |= {name: [value] for name, value in own.items()}
                self.exported |= own.keys()
                self.call(function, arguments)
            case ["exit" | "return" | "break" | "continue", *_]:
                raise _Leaves
            case ["true" | ":" | "false" | "getopts" as program, *_]:
                return program in ("true", ":")
            case ["source" | ".", path, *_]:
                self._include(self.site.text(path) or "", node, path)
            case ["eval", *rest]:
                self._include(" ".join(rest), node, "eval")
            case ["shift", *rest]:
                self.variables["@"] = self.variables["@"][count("".join(rest)) or 1 :]
            case ["set", "--", *rest]:
                self.variables["@"] = rest
            case ["set", *rest] if any(re.fullmatch(r"[-+]\w*a\w*|allexport", w) for w in rest):
                self.exports_all = rest[0].startswith("-")
            case ["read" | "mapfile" | "readarray", *names]:
                self.variables |= {name: [opaque(name)] for name in names if name.isidentifier()}
            case [flag, *_] if flag.startswith("--"):
                self._note_stray_flag(node)
            case [_, *_]:
                self.run(words, self._site(node, own))
        return None

    def call(self, function: str, arguments: list[str]) -> None:
        if function in self.calling:
            return
        self.called.add(function)
        self.calling.append(function)
        self.locals.append({"@": self.variables["@"]})
        self.variables["@"] = arguments
        with suppress(_Leaves):
            self._statement(self.functions[function])
        self.variables |= self.locals.pop()
        self.calling.pop()

    def _include(self, text: str, node: Node, name: str) -> None:
        """Follow text in this same shell. What it launches is placed at the line that names it."""
        site, spoilt_rows = self.site, self.spoilt_rows
        if name not in site.scripts:
            line = site.line_at(node.start_point.row)
            self.site = replace(site, line=line, scripts=(*site.scripts, name))
            self.script(text)
            self.site, self.spoilt_rows = site, spoilt_rows

    def _site(self, node: Node, own: dict[str, str], below: int = 0) -> Site:
        self.reading.step(len(self.variables) // 10)
        exported = sorted(name for name in self.exported if self.variables.get(name))
        environment = {name: self.variables[name][0] for name in exported} | own
        first, findings = node.start_point.row, self.site.findings
        for row in (row for row in self.spoilt_rows if first <= row < node.end_point.row):
            text = f"A blank follows the backslash on line {self.site.line_at(row)}, so the shell "
            text += "passes that blank as an argument and ends the command there."
            findings += (Finding("continuation_spoilt", "refused", text, "Delete the blank."),)
        line = self.site.line_at(first + below)
        secrets = {
            name: "".join(items) for name, items in self.variables.items() if is_secret(name)
        }
        changes = {"environment": environment, "secrets": self.site.secrets | secrets}
        return replace(self.site, line=line, findings=findings, **changes)

    def _note_stray_flag(self, node: Node) -> None:
        launches, line = self.reading.launches, self.site.line_at(node.start_point.row)
        if launches and launches[-1].site.file == self.site.file:
            text = f"Line {line} starts with a flag that never reaches the server, because a "
            text += "comment or a missing backslash ends the command before it."
            found = Finding("flag_cut_off", "assumed", text, "Join the line to its command.")
            launches[-1] = replace(launches[-1], site=launches[-1].site.noting(found))


def _faults(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        if node.is_error or node.is_missing:
            yield node
        pending += [child for child in reversed(node.children) if child.has_error]


def _agreed(outcomes: list[Variables], doubts: list[str]) -> Variables:
    """Keep the words with which every outcome starts a variable, and put a gap after them."""
    agreed = dict(outcomes[0])
    for name in {name for outcome in outcomes[1:] for name in (*outcome, *agreed)}:
        values = [outcome.get(name, []) for outcome in outcomes]
        if any(value != values[0] for value in values):
            gap = "".join(map(opaque, dict.fromkeys([name, *doubts])))
            is_array = max(map(len, values)) > 1
            words = values if is_array else ["".join(value).split(" ") for value in values]
            columns = takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))
            kept = [*(column[0] for column in columns), gap]
            agreed[name] = kept if is_array else [" ".join(kept)]
    return agreed
