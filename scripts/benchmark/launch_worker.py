"""Answers each line of stdin with the cost of launches from beneath 30 Python frames."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean
from typing import Callable

FRAMES = 30
LAUNCHES = 20_000

library = ctypes.CDLL(sys.argv[1])
library.launch.restype = library.slow_launch.restype = ctypes.c_double
with_markers = "markers" in sys.argv[2:]
pools = {count: ThreadPoolExecutor(count) for count in (1, 8)}


def from_depth(measure: Callable[[], float]) -> float:
    depth, frame = 1, sys._getframe()
    while frame.f_back:
        depth, frame = depth + 1, frame.f_back
    return from_depth(measure) if depth < FRAMES - 1 else measure()


def launch(_: int) -> float:
    return from_depth(lambda: library.launch(LAUNCHES, with_markers))


def slow_launch(passes: int) -> float:
    return from_depth(lambda: library.slow_launch(passes))


for request in sys.stdin:
    if request.startswith("tail "):
        print(slow_launch(int(request.split()[1])), flush=True)
    else:
        threads = int(request)
        print(mean(pools[threads].map(launch, range(threads))), flush=True)
