"""A backward kernel is blamed on the forward line that made its node."""

import pytest

from harness.programs import WITH_DRIVER, marked, place, planted, program, related


def test_a_backward_kernel_names_its_node_and_forward_line(sim, torch_python, torch_version):
    source = program("backward_scatter")

    result = sim.run(torch_python, source, fault=planted(source, torch_version))

    assert place(result.culprit["site"]) == marked(source)
    assert (result.culprit["autograd_node"], result.culprit["occurrence"]) == (
        "IndexSelectBackward0",
        2,
    )
    assert related(result.verdict, "backward") == [marked(source, "backward")]
    assert "IndexSelectBackward0" in result.report


def test_a_custom_function_names_its_class_and_both_lines(sim, torch_python, torch_version):
    source = program("backward_custom")

    result = sim.run(torch_python, source, fault=planted(source, torch_version))

    assert place(result.culprit["site"]) == marked(source)
    assert result.culprit["autograd_node"] == "ShiftBackward"
    assert related(result.verdict, "backward") == [
        marked(source, "inside"),
        marked(source, "backward"),
    ]


@pytest.mark.parametrize("kind", ["reentrant", "saved-tensor-hooks"])
def test_a_checkpoints_backward_and_recomputed_kernels_name_the_line_in_it(
    sim, torch_python, torch_version, kind
):
    source = program("backward_checkpoint")

    backward = sim.run(torch_python, source, kind, fault=planted(source, torch_version))
    recomputed = sim.run(torch_python, source, kind, "early", fault="indexSelectSmallIndex:2:710")

    assert place(backward.culprit["site"]) == place(recomputed.culprit["site"]) == marked(source)
    assert backward.culprit["autograd_node"] == "IndexSelectBackward0"
    assert recomputed.culprit["autograd_node"] is None
    assert related(backward.verdict, "backward") == [marked(source, "backward")]


def test_a_second_derivative_has_the_line_of_the_operation(sim, torch_python):
    source = sim.write(
        "penalty.py",
        """
        import torch

        x = torch.ones(4, device="cuda", requires_grad=True)
        y = x.sin()  # culprit
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.sum().backward()
        torch.cuda.synchronize()
        """,
    )

    result = sim.run(torch_python, source, fault="sin_kernel:2:700")

    assert result.culprit["autograd_node"] == "CosBackward0"
    assert place(result.culprit["site"]) == marked(source)


OTHER_PYTORCH = """
    #include <cstdint>
    #include <cstdlib>
    #include <memory>

    namespace at::sequence_number { uint64_t get_and_increment() { return 1; } }
    namespace at { struct RecordFunction { static uint64_t currentThreadId(); }; }
    uint64_t at::RecordFunction::currentThreadId() { return 1; }
    namespace torch::autograd {
    struct Counted { virtual ~Counted() {} };
    struct Node;
    struct Node : BASE { virtual ~Node(); };
    Node::~Node() {}
    void *get_current_node() { abort(); }
    }
    extern "C" void make_node() { at::sequence_number::get_and_increment(); }
"""


@pytest.mark.parametrize(
    ("version", "base"), [("2.11.0", "Counted"), ("2.99.0", "std::enable_shared_from_this<Node>")]
)
def test_an_unrecognized_layout_is_never_read(sim, python, version, base):
    sim.write("torch/version.py", f"__version__ = '{version}'")
    source = sim.write("torch/lib/node.cpp", OTHER_PYTORCH)
    library = source.with_name("libtorch_cpu.so")
    built = sim.bare(
        "g++", "-std=c++17", "-shared", "-fPIC", f"-DBASE={base}", source, "-o", library
    )
    assert built.status == 0, built.stderr
    user = sim.write(
        "p.py",
        f"""
        import ctypes
        from driver import Driver

        driver = Driver()
        driver.start()
        ctypes.CDLL("{library}").make_node()
        driver.launch(driver.function("kernel"))  # culprit
        driver.status("cuCtxSynchronize")
        """,
    )

    result = sim.run(python, user, fault="kernel:1:700", env=WITH_DRIVER)

    assert place(result.culprit["site"]) == marked(user)
    assert "this PyTorch's layout is not recognized" in result.report


TWO_STEPS = """
    import torch

    x = torch.ones(4, device="cuda", requires_grad=True)
    for _ in range(2):
        loss = x.tanh().erf().sum()
        loss.backward()  # backward
    torch.cuda.synchronize()
"""


def test_an_error_that_surfaces_in_the_engine_surfaces_at_backward(sim, torch_python):
    source = sim.write("p.py", TWO_STEPS)

    result = sim.run(
        torch_python, source, fault="erf:1:700", env={"SIMGPU_SURFACE": "at:tanh_backward"}
    )

    assert place(result.verdict["surfaced"]["site"]) == marked(source, "backward")


def test_adding_to_a_gradient_is_blamed_on_backward(sim, torch_python):
    source = sim.write("p.py", TWO_STEPS)

    result = sim.run(torch_python, source, fault="CUDAFunctor_add:1:700")

    assert "forward pass" not in result.report
    assert place(result.culprit["site"]) == marked(source, "backward")
