"""What a benchmark runs on: the simulator, or a real GPU."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
DESCRIBE = "import torch; print(torch.cuda.get_device_name(), 'with PyTorch', torch.__version__)"

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Machine:
    description: str
    library: Path
    #: An interpreter that has PyTorch.
    python: str
    #: With the options that link the shared runtime and the driver.
    nvcc: Sequence[str]
    variables: Variables

    @classmethod
    def simulated(cls, library: Path) -> Machine:
        setup = json.loads((TARGET / "simulator/environment.json").read_text())
        toolkit, simulator = setup["toolkit"], setup["simulator"]
        link = ["-cudart=none", f"-L{simulator}", "-l:libcudart.so.13", "-l:libcuda.so.1"]
        return cls(
            "Host-side costs on a simulated GPU. A real marker's cost is not among them.",
            library,
            setup["torch"][setup["default_torch"]],
            [f"{toolkit}/bin/nvcc", *link, f"-L{toolkit}/lib"],
            {"LD_LIBRARY_PATH": simulator},
        )

    @classmethod
    def real(cls, library: Path) -> Machine:
        found = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
        if found.returncode != 0:
            reason = "".join(found.stderr.strip().splitlines()[-1:])
            sys.exit(f"bench: --gpu needs a GPU, and PyTorch in {sys.executable}: {reason}")
        nvcc = ["nvcc", "-arch=native", "-cudart=shared", "-lcuda"]
        return cls(f"Costs on {found.stdout.strip()}.", library, sys.executable, nvcc, {})
