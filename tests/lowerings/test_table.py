"""Every op of the sample table through Inductor, on its C++ kernel."""

import logging
import os

import pytest
import torch

import inductor_detops
from tests.compiling import no_eager_kernels, profiled, run_and_list_kernels, run_python
from tests.samples import OPS, OPS_BY_NAME, assert_matches
from tests.samples.implementations import redefine
from tests.threads import on_threads

every_op = pytest.mark.parametrize("entry", OPS, ids=repr)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def _enabled():
    with inductor_detops.enable():
        yield


def check_in_one_graph(calls, **options):
    """``calls`` are pairs of a row of the table and its arguments. One graph for all saves most of the time."""
    torch.compiler.reset()
    ops, arguments = [entry.op for entry, _ in calls], [given for _, given in calls]
    compiled = torch.compile(
        lambda lists: [op(*given) for op, given in zip(ops, lists, strict=True)], fullgraph=True, **options
    )
    results, kernels = run_and_list_kernels(compiled, arguments)
    for index, (result, (entry, given)) in enumerate(zip(results, calls, strict=True)):
        assert_matches(result, entry.reference(*given), f"{entry} sample {index}")
    # Inductor may drop a call whose result has no elements. The profiler shows below that none falls back.
    assert len(kernels) >= sum(not torch.is_tensor(result) or result.numel() > 0 for result in results)
    compiled(arguments)
    with no_eager_kernels():
        compiled(arguments)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, *map(slow, [torch.bfloat16, torch.float16, torch.float64])], ids=str)
def test_static_sizes(entry, dtype):
    check_in_one_graph([(entry, given) for given in entry.samples(dtype)], dynamic=False)


_MAIN_OPS = ("nms", "nms_padded", "::roi_align")


@pytest.mark.parametrize("entry", [e if e.name.endswith(_MAIN_OPS) else slow(e) for e in OPS], ids=repr)
def test_dynamic_sizes(entry):
    check_in_one_graph([(entry, given) for given in entry.samples()], dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_the_cpp_wrapper(dtype):
    calls = [(entry, given) for entry in OPS for given in list(entry.samples(dtype))[1:3]]
    check_in_one_graph(calls, options={"cpp_wrapper": True})


@pytest.mark.parametrize("entry", [e for e in OPS if e.differentiable and "backward" not in e.name], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)], ids=str)
def test_compiled_gradients_are_eagers(entry, dtype):
    torch.compiler.reset()
    op, arguments = entry.op, list(entry.samples(dtype))[1]
    gradients = []
    for call in (op, torch.compile(lambda *given: op(*given), fullgraph=True)):
        function, values = entry.as_function(arguments, call)
        output = function(*values)
        gradients.append(torch.autograd.grad(output, values, torch.linspace(-1, 2, len(output)).to(output.dtype)))
    assert_matches(gradients[1], gradients[0])
    with no_eager_kernels():
        torch.autograd.grad(function(*values).sum(), values)


@pytest.mark.parametrize("entry", [entry for entry in OPS if "backward" in entry.name or "nms" in entry.name], ids=repr)
def test_the_thread_count_changes_no_bit(entry):
    torch.compiler.reset()
    op, arguments, results = entry.op, list(entry.samples())[1], []
    for count in (1, 3):
        with on_threads(count):
            results.append(torch.compile(lambda *given: op(*given), fullgraph=True, dynamic=False)(*arguments))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", ["torchvision", "decomposition"])
@pytest.mark.parametrize("name", ["detops::batched_nms", "torchvision::roi_align", "detops::multiscale_roi_align"])
def test_a_device_with_no_lowering_falls_back_aloud(monkeypatch, caplog, name, path):
    torch.compiler.reset()
    redefine(monkeypatch, name, cpp=None)
    monkeypatch.setattr("inductor_detops.ops.selection.has_kernel", lambda *_: path == "torchvision")
    entry = OPS_BY_NAME[name]
    op, arguments = entry.op, next(entry.samples())
    with torch._inductor.config.patch(fx_graph_cache=False), caplog.at_level(logging.WARNING, "inductor_detops"):
        compiled = torch.compile(lambda *given: op(*given), fullgraph=True)
        result, kernels = run_and_list_kernels(compiled, *arguments)
        with profiled() as names:
            compiled(*arguments)
    monkeypatch.undo()
    assert any("torchvision::" in name for name in names) == (path == "torchvision")
    assert_matches(result, entry.reference(*arguments))
    assert not kernels
    assert [(record.detops_op, record.detops_path) for record in caplog.records] == [(name, path)]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "lanes"), [("avx2", 8), ("default", 0)])
def test_other_instruction_sets(capability, lanes):
    if lanes and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("this CPU has no AVX2")
    script = f"""
        import pytest, torch
        from torch._inductor.cpu_vec_isa import pick_vec_isa
        assert (pick_vec_isa() and pick_vec_isa().nelements() or 0) == {lanes}
        chosen = "test_the_cpp_wrapper and (float32 or bfloat16)"
        raise SystemExit(pytest.main([{__file__!r}, "-m", "", "-k", chosen]))
    """
    assert "2 passed" in run_python(script, env={**os.environ, "ATEN_CPU_CAPABILITY": capability, "CI": "true"})
