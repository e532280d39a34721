"""`scripts/gpu-check` on the simulator. The interpreter that it is given plants the faults."""

import pytest

from harness.environment import CHECKOUT, PROGRAMS
from harness.programs import WITH_DRIVER, planted, program


@pytest.fixture
def gpu_check(sim, cublame):
    def run(python, *names, options=(), **keywords):
        options = ["--cublame", cublame, "--python", python, "--only", ",".join(names), *options]
        result = sim.bare(CHECKOUT / "scripts/gpu-check", "--small", *options, **keywords)
        rows = [map(str.strip, line.split("|")[1:4]) for line in result.stdout.splitlines()[2:]]
        table = {name: (outcome, detail) for name, outcome, detail in rows}
        assert result.status == any(it == "FAILED" for it, _ in table.values()), result.stderr
        return table

    return run


@pytest.fixture
def planting(sim, environment):
    """An interpreter that has PyTorch, and runs each named program with its fault."""

    def write(faults):
        cases = "".join(f"*/{name}.py) export SIMGPU_FAULT={it};; " for name, it in faults.items())
        python = environment.torch[environment.default_torch]
        path = sim.write("python", f'#!/bin/sh\ncase $1 in {cases}esac\nexec {python} "$@"\n')
        path.chmod(0o755)
        return path

    return write


def having(table, outcome):
    return {name for name, (found, _) in table.items() if found == outcome}


def test_training_and_right_verdicts_pass(gpu_check, planting):
    faults = {name: planted(program(name)) for name in ("tagger", "backward_scatter")}

    table = gpu_check(planting(faults), "training", "host_second_gpu", *faults)

    assert (having(table, "FAILED"), having(table, "skipped")) == (set(), {"host_second_gpu"})
    assert "Simulated GPU" in table["machine"][1]
    assert table["tagger"][1].endswith("the bug is at 17; CUDA_LAUNCH_BLOCKING=1 gives 17")
    assert "CUDA_LAUNCH_BLOCKING" not in table["backward_scatter"][1]
    for way in ("record", "trace", "sync", "CUDA_LAUNCH_BLOCKING=1"):
        _, detail = table[f"training: {way}"]
        assert detail.startswith("bit-identical; launch-bound") and "compute-bound" in detail


@pytest.fixture
def pretender(sim, python):
    """An interpreter with no PyTorch, for quick runs whose outcome is to be wrong."""
    path = sim.write(
        "pretender",
        f"""
        #!{python}
        import json, os, sys
        from driver import Driver

        if sys.argv[1] == "-c":
            os.execv(sys.executable, sys.argv)
        driver = Driver()
        driver.start()
        kernel = driver.function(os.path.basename(sys.argv[1]))
        # Line 7 is the marked one of logits_to_bce.py, and not of tagger.py.
        exec(compile("\\n" * 6 + "driver.launch(kernel)", sys.argv[1], "exec"))
        driver.call("cuCtxSynchronize")
        machine = dict(torch="", gpu="", gpus=1, packages=[])
        digest = os.environ.get("CUBLAME_MODE") == "sync"
        print(json.dumps(dict(machine, digest=digest, steps=dict(model=[1]))))
        """,
    )
    path.chmod(0o755)
    return path


def test_a_wrong_line_a_missing_fault_and_changed_weights_fail(gpu_check, pretender):
    programs = ["tagger", "logits_to_bce", "one_of_many", "bert_positions"]
    fault = "tagger:1:710,logits:1:710"

    table = gpu_check(pretender, "training", *programs, env=WITH_DRIVER, fault=fault)

    assert having(table, "FAILED") == {"training: sync", *programs[:3]}
    assert "weights differ" in table["training: sync"][1]
    assert "at line 7," in table["tagger"][1] and "the bug is at 17" in table["tagger"][1]
    assert table["logits_to_bce"][1].endswith("at 7; CUDA_LAUNCH_BLOCKING=1 gives None")
    assert "no fault was seen" in table["one_of_many"][1]
    assert table["bert_positions"] == ("skipped", "needs transformers")


def test_a_fallback_is_not_timed_as_trace_mode(gpu_check, pretender):
    table = gpu_check(pretender, "training", env=WITH_DRIVER, refuse="markers")

    assert table["training: trace"][0] == "FAILED"
    assert "ended in record mode" in table["training: trace"][1]


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"devices": 0}, "no GPU"),
        ({"env": {"CUDA_MPS_PIPE_DIRECTORY": "pipes"}}, "under MPS"),
        ({"options": ["--seconds", "0"]}, "no time"),
    ],
)
def test_it_runs_nothing_without_a_gpu_under_mps_or_out_of_time(
    gpu_check, python, keywords, reason
):
    table = gpu_check(python, "tagger", **keywords)

    assert list(table) == ["set-up"] and reason in table["set-up"][1]


def test_every_program_with_a_kernels_bug_says_how_to_simulate_it():
    buggy = [it for it in PROGRAMS.glob("*.py") if "  # culprit\n" in it.read_text()]

    unplanted = {it.stem for it in buggy if "# simulate: " not in it.read_text()}

    assert buggy and all(name.startswith(("host_", "job_")) for name in unplanted), unplanted
