"""A wheel's Python files as syntax trees, with names followed through their imports."""

import ast
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CACHE = Path(__file__).resolve().parents[2] / ".cache"
MAX_IMPORT_DEPTH = 8
Definition = tuple[Path, ast.AST]


class NotConstant(Exception):
    """Only running the code would give this value."""


def wheel_source(package: str, version: str, cache: Path = CACHE) -> Path:
    """The Python files and the metadata of a release, downloaded once."""
    folder = cache / f"{package}-{version}-python"
    if not folder.is_dir():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", scratch]
            pip = [sys.executable, "-m", "pip", *download, f"{package}=={version}"]
            subprocess.run(pip, check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [n for n in wheel.namelist() if n.endswith(".py") or ".dist-info/" in n]
                wheel.extractall(Path(scratch) / "python", names)
            (Path(scratch) / "python").rename(folder)
    return folder


def last_name(node: ast.AST) -> str:
    """`Optional` for both `Optional` and `typing.Optional`."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def calls(node: ast.AST, name: str) -> list[ast.Call]:
    found = (one for one in ast.walk(node) if isinstance(one, ast.Call))
    return [call for call in found if last_name(call.func) == name]


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for node in body:
        if isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield ast.unparse(node.target), node.value


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try):
            yield from _statements(node.body + node.orelse)


class Source:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._trees: dict[Path, ast.Module] = {}

    def tree(self, path: Path) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = ast.parse(path.read_bytes())
        return self._trees[path]

    def module(self, dotted: str) -> Path | None:
        base = self.root.joinpath(*dotted.split("."))
        return next(
            (p for p in (base / "__init__.py", base.with_suffix(".py")) if p.is_file()), None
        )

    def find(self, path: Path | None, name: str, depth: int = 0) -> Definition | None:
        """The class or the value that a name stands for. Of several, NVIDIA's is taken."""
        if path is None or depth > MAX_IMPORT_DEPTH:
            return None
        found: list[Definition | None] = []
        body = self.tree(path).body
        # A module's `__getattr__` imports the names that it offers lazily.
        lazy = [n for top in body if getattr(top, "name", "") == "__getattr__" for n in top.body]  # type: ignore[attr-defined]
        for node in _statements(body + lazy):
            if isinstance(node, ast.ClassDef) and node.name == name:
                return path, node
            if isinstance(node, ast.ImportFrom):
                package = path.relative_to(self.root).parts[: -node.level] if node.level else ()
                for alias in node.names:
                    if (alias.asname or alias.name) in (name, "*"):
                        module = self.module(".".join([*package, *filter(None, [node.module])]))
                        found.append(self.find(module, alias.name.replace("*", name), depth + 1))
            for target, value in assignments([node]):
                if target == name and isinstance(value, ast.Name) and value.id != name:
                    found.append(self.find(path, value.id, depth + 1) or (path, value))
                elif target == name:
                    found.append((path, value))
        ranked = sorted(filter(None, found), key=lambda one: "nvidia" not in one[0].parts)
        return ranked[0] if ranked else None

    def lineage(self, path: Path | None, name: str) -> list[tuple[Path, ast.ClassDef]]:
        """A class and those of its ancestors that the wheel defines."""
        match self.find(path, name):
            case (Path() as home, ast.ClassDef() as cls):
                bases = (ast.unparse(base).partition("[")[0] for base in cls.bases)
                parents = (self.lineage(home, base) for base in bases if base != cls.name)
                return [(home, cls), *(ancestor for parent in parents for ancestor in parent)]
        return []

    def fields(self, path: Path, name: str) -> dict[str, tuple[Path, ast.AnnAssign]]:
        """The annotated fields of a class, with those that it inherits."""
        return {
            ast.unparse(node.target): (home, node)
            for home, cls in reversed(self.lineage(path, name))
            for node in cls.body
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
        }

    def value(self, path: Path, node: ast.AST) -> Any:
        """A constant. Every collection is a list, and a mapping is the list of its keys."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(path, operand)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [one for item in items for one in self._spread(path, item)]
            case ast.Dict(keys) if None not in keys:
                return [self.value(path, key) for key in keys if key]
            case ast.BinOp(left, ast.Add(), right):
                return self.value(path, left) + self.value(path, right)
            case ast.Subscript(generic, inside) if last_name(generic) == "Literal":
                value = self.value(path, inside)
                values = value if isinstance(value, list) else [value]
                return [one for v in values for one in (v if isinstance(v, list) else [v])]
            case ast.Call(ast.Name("list" | "tuple" | "sorted" | "get_args"), [inside]):
                return self.value(path, inside)
            case ast.Attribute(ast.Name(owner), name):
                for home, cls in self.lineage(path, owner)[:1]:
                    if name in (members := dict(assignments(cls.body))) and not cls.bases:
                        return self.value(home, members[name])
            case ast.Name(name) if (found := self.find(path, name)) and found[1] is not node:
                return self.value(*found)
        raise NotConstant

    def constant(self, path: Path | None, node: ast.AST | None) -> Any:
        """The same, or None where it is not constant."""
        try:
            return self.value(path, node) if path and node else None
        except NotConstant:
            return None

    def _spread(self, path: Path, item: ast.expr) -> list[Any]:
        if isinstance(item, ast.Starred):
            return list(self.value(path, item.value))
        return [self.value(path, item)]

    def members(self, path: Path, hint: ast.AST, depth: int = 0) -> list[Definition]:
        """The alternatives of a type hint, with its aliases followed."""
        match hint:
            case ast.BinOp(left, ast.BitOr(), right):
                return self.members(path, left) + self.members(path, right)
            case ast.Constant(str(quoted)):
                return self.members(path, ast.parse(quoted, mode="eval").body)
            case ast.Subscript(generic, inside):
                parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
                if last_name(generic) in ("Annotated", "A", "SkipValidation", "InitVar"):
                    return self.members(path, parts[0])
                if last_name(generic) == "Optional":
                    return [*self.members(path, inside), (path, ast.Constant(None))]
                if last_name(generic) == "Union":
                    return [member for part in parts for member in self.members(path, part)]
            case ast.Name(name) if depth < MAX_IMPORT_DEPTH and (found := self.find(path, name)):
                return self.members(*found, depth + 1)
        return [(path, hint)]
