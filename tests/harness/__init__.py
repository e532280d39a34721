"""What end-to-end tests need to run programs on the simulator. The fixtures are in conftest.py."""

from .environment import CHECKOUT, KERNELS, PROGRAMS, Environment
from .nvcc import Nvcc
from .programs import culprit_line
from .running import Result, Simulator

__all__ = [
    "CHECKOUT",
    "KERNELS",
    "PROGRAMS",
    "Environment",
    "Nvcc",
    "Result",
    "Simulator",
    "culprit_line",
]
