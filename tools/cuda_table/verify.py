"""Scan one-instruction kernels, and compare each answer with what nvcc does with the same file."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from met.cuda.compiler import Compiler
from met.cuda.scan import Build, Compilation, scan_files
from met.cuda.table import instruction_need
from met.hardware.device import DeviceClass
from tools.cuda_table import ptx
from tools.cuda_table.answers import ask_each

_NO_WORK = ("trap", "brkpt", "griddepcontrol")  # The scan calls a kernel of these alone a stub.


@dataclass(frozen=True)
class Outcome:
    accepted: int
    wrong: list[str]


def instructions(compiler: Compiler, every: int = 1) -> list[str]:
    """A well-formed instruction for each form of the table, or for a sample of them."""
    forms = [form for form in ptx.forms(every) if form.slots[0] not in _NO_WORK]
    listed = {form.text: form.key for form in forms if instruction_need(*form.key).accepted}
    real = ask_each(ptx.accepted, compiler, list(ptx.WIDEST), list(listed))
    return list({key: text for text, key in listed.items() if text in real}.values())


def answers(classes: list[DeviceClass], texts: list[str]) -> list[list[bool | None]]:
    """What the scan says of a kernel for each instruction, on each class."""
    targets = [lambda _, each=each: [Compilation(each, Build())] for each in classes]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "all.cu").resolve()).write_text(_source(texts))
        results = scan_files([path], path.parent, targets)
    return [[row.available for row in result.kernels] for result in results]


def _source(texts: list[str]) -> str:
    blocks = (f"{{ {ptx.REGISTERS} {text} end: }}" for text in texts)
    return "".join(
        f'extern "C" __global__ void k{index}() {{ asm volatile("{block}"); }}\n'
        for index, block in enumerate(blocks)
    )


def compare(compiler: Compiler, device_class: DeviceClass, texts: list[str]) -> Outcome:
    arch, (said,) = device_class.arch, answers([device_class], texts)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all.cu").write_text(_source(texts))
        # For an `a` target, nvcc has ptxas check the PTX too. It leaves the file all the same.
        command = [compiler.nvcc, "-ptx", f"-arch={arch}", "all.cu"]
        subprocess.run(command, cwd=scratch, capture_output=True, check=False)
        head, *kernels = re.split(
            r"(?m)^(?=\.visible \.entry)", Path(scratch, "all.ptx").read_text()
        )
    # Each kernel goes on one line, so that the line of an error names it.
    lines = [" ".join(re.sub("//.*", "", text).split()) for text in (head, *kernels)]
    refused: set[int] = set()
    while more := ptx.complaints(
        compiler, "\n".join("" if n in refused else line for n, line in enumerate(lines, 1)), arch
    ):
        refused |= more
    wrong = [
        text
        for number, (text, answer) in enumerate(zip(texts, said, strict=True), 2)
        if answer is not (number not in refused)
    ]
    # Those checks build nothing, so the kernels that pass them are also assembled in full.
    passed = "\n".join(line for number, line in enumerate(lines, 1) if number not in refused)
    if error := compiler.assemble(passed, arch).error:
        wrong.append(f"{arch}: {error}")
    return Outcome(len(texts) - len(refused), wrong)
