"""Scan one-instruction kernels, and compare each answer with what nvcc does with the same file."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from met.cuda.compiler import Compiler
from met.cuda.scan import scan
from met.cuda.table import instruction_need
from met.hardware.device import DeviceClass
from tools.cuda_table import ptx

_NO_WORK = ("trap", "brkpt", "griddepcontrol")  # The scan calls a kernel of these alone a stub.


@dataclass(frozen=True)
class Outcome:
    accepted: int
    wrong: list[str]


def instructions(compiler: Compiler, every: int = 1) -> list[str]:
    """A well-formed instruction for each form of the table, or for a sample of them."""
    forms = [form for form in ptx.forms(every) if form.slots[0] not in _NO_WORK]
    listed = {form.text: form.key for form in forms if instruction_need(*form.key).accepted}
    real = set().union(*(ptx.accepted(compiler, arch, list(listed)) for arch in ptx.WIDEST))
    return list({key: text for text, key in listed.items() if text in real}.values())


def compare(compiler: Compiler, device_class: DeviceClass, texts: list[str]) -> Outcome:
    arch = device_class.arch
    blocks = (f"{{ {ptx.REGISTERS} {text} end: }}" for text in texts)
    source = "".join(
        f'extern "C" __global__ void k{index}() {{ asm volatile("{block}"); }}\n'
        for index, block in enumerate(blocks)
    )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all.cu").write_text(source)
        answers = [row.available for row in scan(Path(scratch, "all.cu"), device_class).kernels]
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
        for number, (text, answer) in enumerate(zip(texts, answers, strict=True), 2)
        if answer is not (number not in refused)
    ]
    return Outcome(len(texts) - len(refused), wrong)
