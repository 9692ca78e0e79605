"""Find the kernels and device functions that a preprocessed file defines."""

from collections.abc import Iterator
from itertools import chain

from msgspec import Struct, structs

from met.cuda.preprocess import CodeItem, Enter, Fork, Leave, Skipped
from met.cuda.source import is_name

# These words take parentheses in a signature, but are never a function's name.
_NOT_NAMES = frozenset(
    "decltype alignas noexcept requires sizeof throw void int float bool typeof".split()  # noqa: SIM905
)
_OPEN, _CLOSE = ("(", "[", "{"), (")", "]", "}")


class Enclosure(Struct, frozen=True):
    scope: tuple[str, ...] = ()
    owner: str = ""  # the class that we are inside
    removed_by: str = ""  # the guard that compiles this code out
    doubt: str = ""  # why it may not be compiled at all
    templated: bool = False  # the class that we are inside is a template
    shared: tuple[str, ...] = ()  # the declarations of shared memory outside any function


class CudaFunction(Struct, frozen=True):
    name: str
    line: int
    is_kernel: bool
    guarded: bool  # whether an #if encloses it
    header: list[str]
    body: list[CodeItem]
    context: Enclosure

    @property
    def is_template(self) -> bool:
        return self.context.templated or (
            "template" in self.header and self.header[1:3] != ["<", ">"]
        )

    @property
    def qualified(self) -> tuple[str, ...]:
        return (*self.context.scope, self.name)


def outline(items: list[CodeItem], context: Enclosure = Enclosure()) -> list[CudaFunction]:  # noqa: B008
    found: list[CudaFunction] = []
    contexts = [context]
    header: list[str] = []
    lines: list[int] = []
    line = brackets = guards = 0
    stream = _inline_fragments(items)
    for item in stream:
        context = contexts[-1]
        if isinstance(item, int):
            line = item
        elif isinstance(item, Enter | Leave):
            guards += 1 if isinstance(item, Enter) else -1
        elif isinstance(item, Skipped):
            removed = structs.replace(context, removed_by=context.removed_by or item.guard)
            found += outline(item.items, removed)
        elif isinstance(item, Fork):
            found += _outline_fork(item, context)
        elif item == "{" and not brackets:
            if (inner := _scope(header, context)) is not None:
                contexts.append(inner)
            else:
                body = _block(stream)
                guards += sum(isinstance(x, Enter) - isinstance(x, Leave) for x in body)
                if _is_member_initialiser(header):
                    header.append(")")
                    lines.append(line)
                    continue
                found += _function(header, lines, body, context, guarded=guards > 0)
            header, lines = [], []
        elif item == ";" or (item == "}" and not brackets):
            if item == "}" and len(contexts) > 1:
                contexts.pop()
            elif "__shared__" in header:
                contexts[-1] = structs.replace(context, shared=(*context.shared, " ".join(header)))
            header, lines, brackets = [], [], 0
        else:
            brackets = max(brackets + (item in _OPEN) - (item in _CLOSE), 0)
            header.append(item)
            lines.append(line)
    if context.removed_by:  # a guard may hold a signature alone, with the body after its #endif
        found += _function(header, lines, [], context, guarded=True)
    return found


def _outline_fork(fork: Fork, context: Enclosure) -> list[CudaFunction]:
    """A function that only some branches define is in doubt. Any other gets a forked body."""
    branches = [outline(items, context) for items in fork.branches]
    live = [{f.qualified: f for f in each if not f.context.removed_by} for each in branches]
    found = []
    for function in chain(*branches):
        versions = [defined.get(function.qualified) for defined in live]
        if function.context.removed_by:
            found.append(function)
        elif all(version and version.context.doubt == context.doubt for version in versions):
            if function is versions[0]:
                body: list[CodeItem] = [Fork(fork.cause, [each.body for each in versions if each])]
                found.append(structs.replace(function, body=body, guarded=True))
        else:
            doubted = structs.replace(function.context, doubt=context.doubt or fork.cause)
            found.append(structs.replace(function, context=doubted, guarded=True))
    return found


def _inline_fragments(items: list[CodeItem]) -> Iterator[CodeItem]:
    """Follow the first branch of any fork that cuts across brackets, so that they still pair."""
    for item in items:
        if isinstance(item, Fork) and any(map(_is_fragment, item.branches)):
            yield Fork(item.cause, [[*each] for each in item.branches])
            yield from _unpaired(item.branches[0])
        else:
            yield item


def _is_fragment(items: list[CodeItem]) -> bool:
    return sum(map(items.count, _OPEN)) != sum(map(items.count, _CLOSE))


def _unpaired(items: list[CodeItem]) -> list[CodeItem]:
    """The part of a fragment that the code after it needs: its open brackets and their heads."""
    kept: list[CodeItem] = []
    depth = start = 0
    for item in _inline_fragments(items):
        kept.append(item)
        depth += (item in _OPEN) - (item in _CLOSE)
        if depth < 0:
            depth, start = 0, len(kept)
        elif depth == 0 and item in (";", "}"):
            del kept[start:]
    return kept


def _block(stream: Iterator[CodeItem]) -> list[CodeItem]:
    """Take items up to the brace that closes the one just read."""
    body: list[CodeItem] = []
    depth = 1
    for item in stream:
        if item == "{":
            depth += 1
        elif item == "}" and not (depth := depth - 1):
            break
        body.append(item)
    return body


def _outside_brackets(header: list[str]) -> Iterator[tuple[int, str]]:
    """A header's tokens outside all brackets, angled ones too, with each opening bracket."""
    depth = angles = 0
    for index, token in enumerate(header):
        if not depth and not angles:
            yield index, token
        depth = max(depth + (token in _OPEN) - (token in _CLOSE), 0)
        if not depth and index and header[index - 1] != "operator":
            opens = token == "<" and is_name(header[index - 1])
            angles = max(angles + opens - {">": 1, ">>": 2}.get(token, 0), 0)


def _scope(header: list[str], context: Enclosure) -> Enclosure | None:
    """The context inside a namespace, `extern "C"` block or class, if the header opens one."""
    if header[-2:-1] == ["extern"]:
        return context
    tokens = [token for _, token in _outside_brackets(header)]
    if "namespace" in tokens:
        names = filter(is_name, tokens[tokens.index("namespace") + 1 :])
        return structs.replace(context, scope=(*context.scope, *names))
    start = next((i for i, token in enumerate(tokens) if token in ("struct", "class")), None)
    if (
        start is None
        or "enum" in tokens
        or "=" in tokens
        or any(map(_marks_device, tokens[start:]))
    ):
        return None
    rest = tokens[start + 1 :]
    rest = rest[: rest.index(":")] if ":" in rest else rest
    if rest[-1:] == ["("]:
        return None
    name = next((each for each in reversed(rest) if is_name(each) and each != "final"), "")
    templated = context.templated or "template" in tokens
    return structs.replace(context, scope=(*context.scope, name), owner=name, templated=templated)


def _is_member_initialiser(header: list[str]) -> bool:
    """True at the brace of `Tile() : size{`."""
    return bool(header) and is_name(header[-1]) and (")", ":") in zip(header, header[1:])  # noqa: B905, RUF007


def _marks_kernel(token: str) -> bool:
    return token == "__global__" or (token.isupper() and token.endswith("_GLOBAL"))


def _marks_device(token: str) -> bool:
    """Libraries spell `__device__` as CUTLASS_DEVICE and the like, in headers we may not have."""
    library = token.isupper() and token.endswith(("_DEVICE", "_DEVICE_INLINE", "DINLINE"))
    return token == "__device__" or library or _marks_kernel(token)


def _function(
    header: list[str], lines: list[int], body: list[CodeItem], context: Enclosure, *, guarded: bool
) -> list[CudaFunction]:
    marks = [index for index, token in enumerate(header) if _marks_device(token)]
    if not marks:
        return []
    candidates: list[tuple[str, int]] = []
    previous = ("", 0)
    for index, token in _outside_brackets(header):
        if index > marks[0]:
            if token == "operator":
                candidates = [(token + "".join(header[index + 1 :]).split("(", 1)[0], index)]
                break
            if token in ("=", "->") or (token == ":" and header[index - 1] == ")"):
                break
            if token == "(" and is_name(previous[0]) and previous[0] not in _NOT_NAMES:
                candidates.append(previous)
        if token != "<":  # a specialisation's arguments stand between its name and parameters
            previous = (token, index)
    # Attributes and unexpanded macros, such as `__launch_bounds__(256)`, look like calls too.
    plain = [each for each in candidates if not (each[0].endswith("__") or each[0].isupper())]
    if not candidates:
        return []
    name, index = plain[0] if plain else candidates[-1]
    name = "operator()" if name == "operator" else name
    is_kernel = any(map(_marks_kernel, header))
    return [CudaFunction(name, lines[index], is_kernel, guarded, header, body, context)]
