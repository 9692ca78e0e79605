"""Verdicts and concurrency against vLLM's own code, on random launches."""

from met.render.text import markdown_table
from tools.oracles.engine.differential import agreement, compare

_SEEDS = {1: "mended on", 2: "mended on", 3: "not seen"}


def section() -> str:
    rows = []
    for version in ("0.24", "0.35"):
        for seed, use in _SEEDS.items():
            found = agreement(list(compare(version, seed)))
            shares = (f"{share:.1%}" for share in (found.agree, found.wrong))
            row = [version, f"{seed}, {use}", f"{found.cases:,}", *shares, f"{found.starts:,}"]
            rows.append([*row, f"{found.close:.1%}"])
    header = (
        "vLLM",
        "Seed",
        "Launches",
        "Same verdict",
        "Wrong",
        "Starts",
        "Concurrency within 1%",
    )
    return markdown_table(header, rows)
