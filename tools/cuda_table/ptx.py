"""Put every form of ptx_forms.txt to ptxas, many at a time, and read its errors by line."""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from met.cuda.compiler import Compiler

REGISTERS = ".reg .b8 c; .reg .b16 h; .reg .b32 r; .reg .b64 l; .reg .b128 q; .reg .pred p;"
SPECIAL_REGISTERS = """
tid.x ntid.x laneid warpid nwarpid ctaid.x nctaid.x smid nsmid gridid is_explicit_cluster
clusterid.x nclusterid.x cluster_ctaid.x cluster_nctaid.x cluster_ctarank cluster_nctarank
lanemask_eq lanemask_le lanemask_lt lanemask_ge lanemask_gt clock clock_hi clock64 globaltimer
globaltimer_lo globaltimer_hi reserved_smem_offset_begin reserved_smem_offset_end
reserved_smem_offset_cap total_smem_size aggr_smem_size dynamic_smem_size current_graph_exec
"""
_TYPE = re.compile(r"(?:[bsuf]|bf|tf)(\d+)(?:x(2))?|u?e(\d)m(\d)(?:x(\d))?|pred")
_BY_BITS = {1: "p", 8: "c", 16: "h", 32: "r", 64: "l", 128: "q"}
# Every form is accepted by one of these, or by no target at all.
WIDEST = ("sm_90a", "sm_100a", "sm_103a", "sm_120a")
_BATCH = 5_000


class CrashError(Exception):
    """ptxas failed, and named no line."""


@dataclass(frozen=True, slots=True)
class Form:
    line: int  # of ptx_forms.txt
    slots: tuple[str, ...]  # the opcode, then each qualifier; "" where an optional one is left out
    operands: str

    @property
    def key(self) -> tuple[str, int]:
        """What the scanner sees of it: the opcode with its qualifiers, and how many operands."""
        commas = re.sub(r"\[.*?\]|\{.*?\}", "", self.operands).count(",")
        return self.text.split()[0], commas + bool(self.operands)

    @property
    def text(self) -> str:
        return f"{'.'.join(filter(None, self.slots))} {self.operands};"


def forms(every: int = 1) -> Iterator[Form]:
    """`every` thins out the forms of each line."""
    lists: dict[str, list[str]] = {}

    def choices(slot: str) -> list[str]:
        words = [word for name in slot.rstrip("?").split("|") for word in lists.get(name, [name])]
        widths = range(8, 257, 8)
        words = [word.replace("nN", f"n{width}") for word in words for width in widths]
        return list(dict.fromkeys(["", *words] if slot.endswith("?") else words))

    text = Path(__file__).with_name("ptx_forms.txt").read_text()
    for number, line in enumerate(text.split("\n"), 1):
        if " = " in line:
            name, _, slot = line.partition(" = ")
            lists[name] = choices(slot)
        elif line and not line.startswith("#"):
            head, _, tail = line.partition(" :")
            parts = [part.split("/") for part in re.split("[<>]", tail.strip())]
            pairs = product(product(*map(choices, head.split())), product(*parts))
            for slots, operands in islice(pairs, 0, None, every):
                yield Form(number, slots, _operands("".join(operands), slots))


def special_registers() -> dict[str, list[str]]:
    """Each special register, with a read of it at each width."""
    return {
        f"%{name.partition('.')[0]}": [
            f"mov.{kind}, %{name};" for kind in ("u32 r", "u64 l", "pred p")
        ]
        for name in SPECIAL_REGISTERS.split()
    }


def _bits(name: str) -> int:
    width, pair, exponent, mantissa, count = _TYPE.fullmatch(name).groups()
    if exponent:
        return (4 if exponent + mantissa == "21" else 8) * int(count or 1)
    return int(width or 1) * int(pair or 1)


def _vector(register: str, length: int) -> str:
    return "{" + ", ".join([register] * max(length, 1)) + "}"


def _operands(template: str, slots: tuple[str, ...]) -> str:
    def numbers(pattern: str) -> list[int]:
        found = re.search(rf" {pattern} ", f" {' '.join(slots)} ")
        return [int(number) for number in found.groups()] if found else []

    def fragment(letter: str, bits: list[int]) -> str:
        rows, columns, depth = numbers(r"m(\d+)n(\d+)k(\d+)")
        width = bits["DABC".index(letter)]
        if width == 4 and any("f8f6f4" in slot for slot in slots):
            width = 8
        if letter == "A" and any(slot.startswith("sp") for slot in slots):
            depth //= 2
        elements = {"A": rows * depth, "B": depth * columns}.get(letter, rows * columns)
        per_thread_bits = elements * width // (128 if slots[0] == "wgmma" else 32)
        register_bits = max(width, 32)
        return _vector(_BY_BITS[register_bits], per_thread_bits // register_bits)

    def operand(found: re.Match[str]) -> str:
        letter = found[0]
        if "*" in letter:
            return _vector(letter[0], int(letter[2:]))
        if letter == "X":
            lanes = {"16x128b": 2, "16x256b": 4}
            return _vector("r", numbers(r"x(\d+)")[0] * max(lanes.get(slot, 1) for slot in slots))
        bits = [_bits(slot) for slot in slots[1:] if _TYPE.fullmatch(slot)]
        if letter in "ABCD":
            return fragment(letter, bits)
        register = _BY_BITS[{"S": bits[0], "W": 2 * bits[-1]}.get(letter, bits[-1])]
        length = numbers(r"v(\d)") if letter == "V" else []
        return _vector(register, length[0]) if length else register

    return re.sub(r"\w\*\d|\b[A-Z]\b", operand, template)


def complaints(compiler: Compiler, ptx: str, arch: str) -> set[int]:
    """The lines of a module that ptxas refuses. A virtual arch has it check, and build nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.ptx").write_text(ptx)
        command = [compiler.ptxas, "-w", f"-arch={arch.replace('sm_', 'compute_')}", "in.ptx"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    lines = {int(line) for line in re.findall(r"in\.ptx, line (\d+); error", done.stderr)}
    if done.returncode and not lines:
        raise CrashError(done.stderr[-300:])
    if fatal := re.search(r"in\.ptx, line (\d+); fatal.*", done.stderr):
        raise RuntimeError(f"{fatal[0]}: {ptx.splitlines()[int(fatal[1]) - 1]}")
    return lines


def accepted(compiler: Compiler, arch: str, instructions: Sequence[str]) -> set[str]:
    passed: set[str] = set()
    head = f".version 9.0\n.target {arch}\n.address_size 64\n.entry k() {{ {REGISTERS}\n"
    batches = [instructions[at : at + _BATCH] for at in range(0, len(instructions), _BATCH)]
    while batches:
        batch = batches.pop()
        try:
            refused = complaints(compiler, head + "\n".join(batch) + "\nend: ret; }\n", arch)
        except CrashError as error:
            # Some ill-formed instructions crash ptxas. Halving the batch finds them.
            if len(batch) > 1:
                batches += (batch[: len(batch) // 2], batch[len(batch) // 2 :])
            else:
                print(f"{arch}: {batch[0][:100]}: {error}", file=sys.stderr)
            continue
        # An error hides those of later passes, so only a batch with none is accepted.
        if not refused:
            passed.update(batch)
        elif rest := [text for line, text in enumerate(batch, 5) if line not in refused]:
            batches.append(rest)
    return passed


def merged(rows: set[tuple[str, ...]]) -> list[tuple[tuple[str, ...], ...]]:
    """Cover exactly these forms with few rows, each a list of choices for each slot."""
    boxes = [tuple((word,) for word in row) for row in sorted(rows)]
    for slot in reversed(range(1, len(boxes[0]))):
        groups = defaultdict(list)
        for box in boxes:
            groups[box[:slot], box[slot + 1 :]] += box[slot]
        boxes = [(*head, tuple(sorted(words)), *tail) for (head, tail), words in groups.items()]
    return boxes
