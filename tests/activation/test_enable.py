import copy
import dataclasses
import logging
import os
import pickle
import re
import threading
from importlib.metadata import requires

import pytest
import torch
from torch._dynamo.exc import InvalidBackend
from torch._inductor import compile_fx
from torch._inductor.utils import run_and_get_code
from torchvision.ops import batched_nms

import inductor_detops
from inductor_detops import Settings, UnsupportedEnvironmentError, disable, enable, is_enabled
from inductor_detops._core import scope
from inductor_detops.activation import environment
from inductor_detops.activation.switch import active_settings
from tests.compiling import graphs_at_most, run_and_list_kernels, run_python

BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30], [0, 0, 10, 10]])
SCORES, CLASSES = torch.tensor([0.9, 0.8, 0.7, 0.6]), torch.tensor([0, 0, 0, 1])


@pytest.fixture(autouse=True)
def _disabled():
    disable()
    yield
    disable()


def suppress(boxes, scores, classes):
    # `batched_nms` was imported by name before any enable().
    rows = torch.where(scores > 0.1)[0]
    return batched_nms(boxes[rows], scores[rows], classes[rows], 0.5)


def test_importing_changes_nothing_and_checks_nothing():
    run_python("""
        import sys, inductor_detops
        assert "torch" not in sys.modules
        import torch
        torch.__version__ = "1.0"
        assert not inductor_detops.is_enabled()
        assert "torchvision" not in sys.modules and "torch._inductor" not in sys.modules
    """)


def test_every_public_name_exists():
    assert all(hasattr(inductor_detops, name) for name in inductor_detops.__all__)


def test_the_context_manager_puts_the_earlier_state_back():
    plain = Settings(fast_convolution=False)
    with enable(plain):
        with enable():
            assert active_settings() == plain
        with pytest.raises(KeyError), enable(Settings()):
            assert active_settings() == Settings()
            raise KeyError
        assert active_settings() == plain
    assert not is_enabled()


def test_enabling_again_keeps_what_was_compiled():
    enable()
    compiled = torch.compile(suppress, backend="eager")
    with graphs_at_most(1):
        compiled(BOXES, SCORES, CLASSES)
        enable()
        compiled(BOXES, SCORES, CLASSES)


def test_disable_waits_for_another_threads_compilation():
    def backend(graph, _):
        disabling.start()
        disabling.join(0.3)
        seen.append(scope.current())
        return graph

    enable()
    seen, disabling = [], threading.Thread(target=disable)
    torch.compile(lambda boxes: boxes + 1, backend=backend)(BOXES)
    disabling.join()
    assert seen == [Settings()] and not is_enabled() and not torch._dynamo.config.capture_scalar_outputs


def test_another_thread_gets_one_graph():
    enable()
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.compile(suppress)(BOXES, SCORES, CLASSES)))
    with graphs_at_most(1):
        thread.start()
        thread.join()
    assert results[0].tolist() == [0, 2, 3]


@pytest.mark.slow
def test_the_backend_needs_no_import():
    run_python("""
        import torch, torchvision
        from torch._dynamo.utils import counters
        def suppress(boxes, scores):
            keep = torchvision.ops.nms(boxes, scores, 0.5)
            return torchvision.ops.batched_nms(boxes[keep], scores[keep], keep, 0.5)
        boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10]])
        assert torch.compile(suppress, backend="detops")(boxes, torch.tensor([0.9, 0.8])).tolist() == [0]
        assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    """)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_naming_the_backend_enables_the_package_each_time(fullgraph):
    compiled = torch.compile(suppress, backend="detops", fullgraph=fullgraph)
    assert is_enabled()
    with graphs_at_most(1):
        keep, kernels = run_and_list_kernels(compiled, BOXES, SCORES, CLASSES)
    assert (keep.tolist(), kernels) == ([0, 2, 3], ["nms"])


def test_listing_or_mistyping_backends_enables_nothing():
    assert "detops" in torch.compiler.list_backends()
    with pytest.raises(InvalidBackend):
        torch.compile(suppress, backend="detop")
    assert not is_enabled()


def test_the_backend_passes_mode_options_and_dynamic_on(monkeypatch):
    seen = []

    def record(graph, inputs, config_patches, **_):
        values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        seen.append((config_patches, any(isinstance(value, torch.SymInt) for value in values)))
        return graph

    monkeypatch.setattr(compile_fx, "compile_fx", record)
    for arguments in ({"mode": "max-autotune-no-cudagraphs"}, {"options": {"cpp_wrapper": True}, "dynamic": True}):
        torch.compiler.reset()
        torch.compile(suppress, backend="detops", **arguments)(BOXES[:3], SCORES[:3], CLASSES[:3])
    assert seen[0][0]["max_autotune"] and not seen[0][1]
    assert seen[1] == ({"cpp_wrapper": True}, True)


def test_the_backend_says_so_when_it_was_disabled_in_between(caplog):
    compiled = torch.compile(lambda x: x.t(), backend="detops")
    disable()
    with caplog.at_level(logging.WARNING, "inductor_detops"):
        compiled(BOXES)
    assert "stock Inductor" in caplog.text


@pytest.mark.parametrize("version", ["2.9.1+cpu", "3.0.0a0+git1234"])
def test_an_unsupported_torch_gets_one_message(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(UnsupportedEnvironmentError, match=rf"but torch {re.escape(version)} is installed. Run: pip"):
        enable()
    assert not is_enabled()


def test_the_checked_range_is_the_declared_one():
    (first, past) = (".".join(map(str, version)) for version in environment.TORCH_RANGE)
    assert f"torch<{past},>={first}" in requires("inductor-detops")


def test_a_missing_compiler_gets_one_message():
    message = "needs a C\\+\\+ compiler to build its kernels, but no-such-compiler does not run"
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(UnsupportedEnvironmentError, match=message),
    ):
        torch.compile(suppress, backend="detops")


def test_wrong_settings_are_named():
    with pytest.raises(ValueError, match=r"names 'nms', but the ops with features are .*'roi_align'"):
        Settings(feature_dtypes={"nms": torch.float32})
    with pytest.raises(ValueError, match=r"\['roi_align'\] is 'bf16'"):
        Settings(feature_dtypes={"roi_align": "bf16"})
    with pytest.raises(TypeError, match="takes an inductor_detops"):
        enable({"fast_convolution": False})


def test_settings_can_be_handed_to_another_process():
    settings = Settings(feature_dtypes={"roi_align": torch.bfloat16}, fast_convolution=False)
    for twin in pickle.loads(pickle.dumps(settings)), copy.deepcopy(settings), Settings(**dataclasses.asdict(settings)):
        assert (twin, hash(twin), repr(twin)) == (settings, hash(settings), repr(settings))
        with pytest.raises(TypeError):
            twin.feature_dtypes["roi_pool"] = torch.float16


def test_the_caches_are_on_and_never_stale(monkeypatch):
    counters, image, weight = torch._dynamo.utils.counters, torch.randn(1, 2, 5, 5), torch.randn(8, 2, 3, 3)

    def convolve(image, weight):
        return torch.conv2d(image, weight)

    def compile_anew():
        torch.compiler.reset()
        counters.clear()
        _, (source,) = run_and_get_code(torch.compile(convolve), image, weight)
        return "cpp_detops_convolution" in source, bool(counters["inductor"]["fxgraph_cache_hit"])

    # A new digest is what an edit to any source file gives.
    monkeypatch.setattr("inductor_detops.activation.cache_key._source_digest", os.urandom(8).hex)
    with enable():
        assert [compile_anew(), compile_anew()] == [(True, False), (True, True)]
        monkeypatch.setattr("inductor_detops.activation.cache_key._source_digest", os.urandom(8).hex)
        assert compile_anew() == (True, False)
    with enable(Settings(fast_convolution=False)):
        assert compile_anew() == (False, False)
    assert not compile_anew()[0]


def test_the_digest_covers_python_and_kernel_sources(monkeypatch, tmp_path):
    from inductor_detops.activation import cache_key

    monkeypatch.setattr(cache_key, "__file__", str(tmp_path / "activation/cache_key.py"))
    (tmp_path / "kernels").mkdir()
    digests = set()
    for name, text in [("lowering.py", "a"), ("lowering.py", "b"), ("kernels/nms.h", "a"), ("kernels/nms.h", "b")]:
        (tmp_path / name).write_text(text)
        digests.add(cache_key._source_digest.__wrapped__())
    assert len(digests) == 4
