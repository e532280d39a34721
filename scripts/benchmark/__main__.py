"""Compares programs with and without cublame, as live processes that take turns on one core."""

from __future__ import annotations

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Callable

from .machine import TARGET, Machine, Variables

HERE = Path(__file__).parent
ALL_CORES = os.sched_getaffinity(0)
ONE_CORE = {max(ALL_CORES)}
OPTIMIZERS = ["default", "foreach=False"]

Samples = dict[str, list[float]]


class Bench:
    def __init__(self, machine: Machine, folder: Path, sets: int) -> None:
        self.machine, self.folder, self.sets = machine, folder, sets
        self.bare = {**os.environ, **machine.variables, "OMP_NUM_THREADS": "1"}

    def recorded(self, mode: str, **settings: str) -> Variables:
        library = str(self.machine.library)
        chosen = {"LD_PRELOAD": library, "CUBLAME_DIR": str(self.folder), "CUBLAME_MODE": mode}
        return {**self.bare, **chosen, **settings}


class Worker:
    def __init__(self, command: Sequence[object], variables: Variables) -> None:
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def ask(self, request: str, cores: set[int] = ONE_CORE) -> float:
        assert self.process.stdin and self.process.stdout
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
        print(request, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"a worker failed: {self.process.args!r}")
        return float(answer)


@contextlib.contextmanager
def started(
    variants: Mapping[str, tuple[Sequence[object], Variables]],
) -> Iterator[dict[str, Worker]]:
    workers = {name: Worker(*variant) for name, variant in variants.items()}
    try:
        yield workers
    finally:
        for worker in workers.values():
            worker.process.communicate()


def take_turns(names: Sequence[str], rounds: int, measure: Callable[[str], float]) -> Samples:
    """Each round measures every variant, in a new order. The first tenth warms them up."""
    samples: Samples = {name: [] for name in names}
    order = random.Random(0)
    for number in range(-(rounds // 10), rounds):
        for name in order.sample(names, len(names)):
            sample = measure(name)
            if number >= 0:
                samples[name].append(sample)
    return samples


def show(label: str, values: Sequence[float], unit: str, digits: int = 0) -> None:
    low, median, high = (f"{it:.{digits}f}" for it in statistics.quantiles(values, n=4))
    print(f"| {label} | {median} {unit} | {low} to {high} |", flush=True)


def differences(samples: Samples, name: str, base: str) -> list[float]:
    return [ours - theirs for ours, theirs in zip(samples[name], samples[base])]


def ratios(samples: Samples, name: str, base: str) -> list[float]:
    return [ours / theirs for ours, theirs in zip(samples[name], samples[base])]


def launch(bench: Bench) -> None:
    library = bench.folder / "launches.so"
    build = [*bench.machine.nvcc, HERE / "launches.cu", "-O2", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run([*map(str, build), "-o", library], check=True)
    command = [bench.machine.python, HERE / "launch_worker.py", library]
    variants = {
        "bare": (command, bench.bare),
        "marked": ([*command, "markers"], bench.bare),
        "trace": (command, bench.recorded("trace")),
        "record": (command, bench.recorded("record")),
    }
    with started(variants) as workers:
        one = take_turns(list(workers), 100, lambda name: workers[name].ask("1"))
        show("a launch, bare", one["bare"], "ns")
        show("own work per launch, trace", differences(one, "trace", "marked"), "ns")
        show("own work per launch, record", differences(one, "record", "bare"), "ns")
        for cores, label in [(ONE_CORE, "one core"), (ALL_CORES, f"{len(ALL_CORES)} cores")]:

            def with_threads(name: str, cores: set[int] = cores) -> float:
                variant, threads = name.split()
                return workers[variant].ask(threads, cores)

            both = take_turns(["bare 1", "record 1", "bare 8", "record 8"], 100, with_threads)
            alone = statistics.median(differences(both, "record 1", "bare 1"))
            own = [it / alone for it in differences(both, "record 8", "bare 8")]
            show(f"the same with 8 threads on {label}", own, "times", 2)
        for passes, label in [(1, "with"), (3, "without")]:

            def tail(name: str, passes: int = passes) -> float:
                return workers[name].ask(f"tail {passes}")

            for name, values in take_turns(["bare", "trace"], 30, tail).items():
                show(f"a whole launch at p99.9 {label} interrupts, {name}", values, "ns")


def step(bench: Bench) -> None:
    command = [bench.machine.python, HERE / "step_worker.py"]
    close = {
        "bare": ([*command, "none"], bench.bare),
        "bare again": ([*command, "none"], bench.bare),
        "record": ([*command, "none"], bench.recorded("record")),
        "trace": ([*command, "none"], bench.recorded("trace")),
        "trace, every 16": ([*command, "none"], bench.recorded("trace", CUBLAME_MARKER_EVERY="16")),
        "trace with --values": ([*command, "none"], bench.recorded("trace", CUBLAME_VALUES="1")),
    }
    distant = {
        "sync": ([*command, "none"], bench.recorded("sync")),
        "anomaly mode": ([*command, "anomaly"], bench.bare),
        "profiler with stacks": ([*command, "profiler"], bench.bare),
        "memory history": ([*command, "memory"], bench.bare),
    }
    times: Samples = {optimizer: [] for optimizer in OPTIMIZERS}
    medians: dict[str, Samples] = {optimizer: {} for optimizer in OPTIMIZERS}
    order = random.Random(0)
    # Two equal processes can differ by a percent or two for life, so each is started many times.
    for repeat in range(bench.sets):
        variants = list((close | distant if repeat < 3 else close).items())
        with started(dict(order.sample(variants, len(variants)))) as workers:
            for optimizer in OPTIMIZERS:

                def measure(name: str, optimizer: str = optimizer) -> float:
                    return workers[name].ask(optimizer)

                samples = take_turns(list(workers), 30, measure)
                times[optimizer].append(statistics.median(samples["bare"]) / 1e6)
                for name, _ in variants[1:]:
                    median = statistics.median(ratios(samples, name, "bare"))
                    medians[optimizer].setdefault(name, []).append(median)
    for optimizer in OPTIMIZERS:
        show(f"a training step ({optimizer}), bare", times[optimizer], "ms", 2)
        for name, values in medians[optimizer].items():
            show(f"a training step ({optimizer}), {name}", values, "times", 3)


def start(bench: Bench) -> None:
    variants = {"bare": bench.bare, "preloaded": bench.recorded("trace")}

    def timed(*command: str) -> Callable[[str], float]:
        def measure(name: str) -> float:
            began = time.perf_counter()
            subprocess.run(command, env=variants[name], check=True)
            return 1000 * (time.perf_counter() - began)

        return measure

    empty = take_turns(list(variants), 300, timed("/bin/true"))
    show("added to a process without CUDA", differences(empty, "preloaded", "bare"), "ms", 2)
    imports = take_turns(list(variants), 20, timed(bench.machine.python, "-c", "import torch"))
    show("`import torch`", ratios(imports, "preloaded", "bare"), "times", 3)


def main() -> None:
    parts = {"launch": launch, "step": step, "start": start}
    parser = argparse.ArgumentParser(prog="bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; by default, all")
    add("--gpu", action="store_true", help="use this machine's GPU, nvcc and python3")
    add("--library", type=Path, default=TARGET / "release/libcublame.so")
    add("--sets", type=int, default=20, help="how often the step's processes are started")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no benchmark {', '.join(unknown)}: choose from {', '.join(parts)}")
    if arguments.sets < 2:
        parser.error("--sets: a spread needs at least 2")
    library = arguments.library.resolve()
    if not library.is_file():
        parser.error(f"--library: no file {library}")
    machine = Machine.real(library) if arguments.gpu else Machine.simulated(library)
    print(f"{machine.description}\n")
    print("| Measured | Median | Quartiles |\n| --- | --- | --- |")
    # Not in /tmp, which may be memory: writing the ring back to a disk is part of the cost.
    TARGET.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        for name in arguments.parts or parts:
            parts[name](Bench(machine, Path(folder), arguments.sets))


main()
