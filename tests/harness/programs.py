"""The programs in `tests/programs`. Each holds a real bug, and says how to simulate it."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from .environment import CHECKOUT, PROGRAMS

#: For programs that import `harness.driver` on an interpreter without packages. The folder's name
#: makes it a library, so that the program's own line is the site.
WITH_DRIVER = {"PYTHONPATH": CHECKOUT / "tests/harness/site-packages", "PYTHONDONTWRITEBYTECODE": 1}

#: The simulator runs no device code, so it is told which launch of doctor's kernels is armed.
DOCTORS_FAULTS = "doctor_assert:2:710,doctor_illegal_address:2:700,doctor_misaligned_address:2:716"


def program(name: str) -> Path:
    return PROGRAMS / f"{name}.py"


def planted(source: Path, torch_version: str = "") -> str:
    """The `SIMGPU_FAULT` of a `# simulate:` line, or of `# simulate on VERSION:`."""
    found = dict(re.findall(r"^# simulate(?: on (\S+))?: (\S+)$", source.read_text(), re.MULTILINE))
    return found.get(torch_version, found[""])


def marked_line(source: Path, mark: str) -> int:
    """The number of the one line that ends in this comment."""
    lines = enumerate(source.read_text().splitlines(), 1)
    (number,) = (number for number, text in lines if text.endswith((f"# {mark}", f"// {mark}")))
    return number


def culprit_line(source: Path) -> int:
    return marked_line(source, "culprit")


def place(site: dict | None) -> tuple[Path, int] | None:
    return site and (Path(site["file"]), site["line"])


def marked(source: Path, mark: str = "culprit") -> tuple[Path, int]:
    """What `place` gives for the line with this mark."""
    return source, marked_line(source, mark)


def related(verdict: dict, role: str) -> list[tuple[Path, int] | None]:
    return [place(it["site"]) for it in verdict["related"] if it["role"] == role]


def compile_c(source: Path, output: Path, *flags: object) -> Path:
    command = ["gcc", "-O1", "-g", "-Wall", "-Werror", source, "-o", output, *flags, "-ldl"]
    subprocess.run([str(word) for word in command], check=True)
    return output
