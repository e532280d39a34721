"""Kernels that the user wrote, launched through Triton or from an extension of PyTorch."""

import json
import re
import shutil
import subprocess

import pytest

from harness.programs import culprit_line, marked, marked_line, place

TRITON = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit(debug={checked})
    def {name}(table, ids, output, rows, BLOCK: tl.constexpr):
        lanes = tl.arange(0, BLOCK)
        chosen = tl.load(ids + lanes)
        tl.device_assert(chosen < rows, "{message}")  # check
        tl.store(output + lanes, tl.load(table + chosen))

    table, output = torch.ones(100).cuda(), torch.empty(32).cuda()
    good, bad = torch.arange(32).cuda(), torch.full((32,), 2**40).cuda()
    {name}[(1,)](table, good, output, 100, BLOCK=32)
    {name}[(1,)](table, bad, output, 100, BLOCK=32)  # culprit
    output.sin().tolist()  # surfaced
"""


def triton_program(sim, name, checked, message="unknown id"):
    return sim.write("p.py", TRITON.format(name=name, checked=checked, message=message))


def test_a_triton_kernel_is_blamed_on_the_line_that_launched_it(sim, torch_python):
    source = triton_program(sim, "look_up", checked=False)

    result = sim.run(torch_python, source, fault="look_up:2:700")

    assert result.verdict["diagnosis"] == "illegal-address"
    assert (result.culprit["kernel"], place(result.culprit["site"])) == ("look_up", marked(source))
    assert place(result.verdict["surfaced"]["site"]) == marked(source, "surfaced")
    assert (result.culprit["library_site"], result.culprit["generated"]) == (None, None)
    assert ":::" not in result.report, "Triton's own frames are shown"


def test_a_triton_kernels_own_assert_is_not_taken_for_a_compiled_one(sim, torch_python):
    source = triton_program(sim, "triton_look_up", checked=True)

    result = sim.run(torch_python, source, fault="look_up:2:710")

    assert result.verdict["diagnosis"] == "device-assert"
    assert place(result.culprit["site"]) == marked(source)
    assert "tl.device_assert" in result.report and "torch.compile" not in result.report

    for message, diagnosis in [
        ("unknown id", "device-assert"),
        ("index out of bounds", "index-out-of-range"),
    ]:
        # Triton gives the driver the assert's file and line, but never its kernel's name.
        log = sim.write(
            "job.log",
            f"{source}:{marked_line(source, 'check')}: unknown: block: [0,0,0], thread: [0,0,0] "
            f"Assertion `{message}` failed.",
        )
        verdict = json.loads(result.command("report", "--json", "--log", log))
        report = result.command("report", "--log", log)

        assert verdict["diagnosis"] == diagnosis
        assert place(verdict["assertion"]) == marked(source, "check")
        assert f"`{message}` failed" in report and "compil" not in report.replace(str(source), "")


KERNEL = """
    __global__ void shift_rows(float *values, long offset) { values[threadIdx.x + offset] += 1; }

    void launch_shift(float *values, int count, long offset, cudaStream_t stream) {
        shift_rows<<<1, count, 0, stream>>>(values, offset);  // culprit
    }
"""

# Only the host compiler sees PyTorch's headers, and few of them, to keep the build short.
BINDING = """
    #include <c10/cuda/CUDAStream.h>
    #include <torch/csrc/utils/pybind.h>
    #include <torch/library.h>

    void launch_shift(float *values, int count, long offset, cudaStream_t stream);

    void shift(const at::Tensor &values, int64_t offset) {
        auto stream = c10::cuda::getCurrentCUDAStream();
        launch_shift(values.data_ptr<float>(), values.numel(), offset, stream);  // culprit
    }

    PYBIND11_MODULE(rows, module) { module.def("shift", &shift); }
    TORCH_LIBRARY(rows, library) { library.def("shift", &shift); }
"""


def build_extension(sim, nvcc, python):
    """Returns the module and its two sources, outermost first."""
    binding, kernel = sim.write("binding.cpp", BINDING), sim.write("kernel.cu", KERNEL)
    (torch,) = python.parents[1].glob("lib/*/site-packages/torch")
    (headers,) = python.resolve().parents[1].glob("include/python3*")
    flags = [str(binding), "-shared", "-std=c++20", "-Xcompiler=-fPIC,-g1"]
    flags += [f"-I{torch}/include", f"-I{headers}", f"-L{torch}/lib"]
    flags += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_python"]
    if "libcudart.so.12" in (path.name for path in torch.parent.glob("nvidia/*/lib/*")):
        pytest.skip("the only nvcc is CUDA 13's")
    return shutil.copy(nvcc(kernel, flags=flags), sim.folder / "rows.so"), [binding, kernel]


# One test, since each process that ran a part of it would build the extension again.
def test_an_extensions_own_frames_are_shown_under_the_python_line(sim, nvcc, torch_python):
    module, sources = build_extension(sim, nvcc, torch_python)
    source = sim.write(
        "p.py",
        """
        import sys
        import torch
        import rows

        shift = {"pybind11": rows.shift, "operator": torch.ops.rows.shift}[sys.argv[1]]
        values = torch.zeros(8).cuda()
        shift(values, 0)
        shift(values, 2**40)  # culprit
        values.sin().tolist()
        """,
    )

    def native_lines(route):
        result = sim.run(torch_python, source, route, fault="shift_rows:2:700")
        assert result.culprit["kernel"] == "shift_rows"
        assert place(result.culprit["site"]) == marked(source)
        return re.findall(r"^ +::: (.*)", result.report[result.report.index("p.py:8") :], re.M)

    binding, kernel = (f"{path.name}:{culprit_line(path)}" for path in sources)
    for route in ("pybind11", "operator"):
        assert native_lines(route) == [f"{binding} in shift", f"{kernel} in launch_shift"]

    subprocess.run(["strip", "--strip-debug", module], check=True)
    for route in ("pybind11", "operator"):
        assert [line.split()[-1] for line in native_lines(route)] == ["shift", "launch_shift"]
