"""Which C++ files are built, when, and in how many runs of the compiler."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torchvision
from torch._dynamo.utils import counters
from torch._inductor import config, cpu_vec_isa
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache
from torch._inductor.cpp_builder import CppBuilder
from torch._inductor.utils import fresh_cache

import inductor_detops
from inductor_detops._compat import builds
from inductor_detops.activation import foreseen_builds
from inductor_detops.compile_time import early_builds, joined_builds
from inductor_detops.convolution import choice
from tests.compiling import ROOT, run_and_list_kernels, run_python
from tests.samples.draw import Draw


@pytest.fixture
def built(monkeypatch):
    """The text of each file with a kernel that the compiler is run on."""
    sources, stock = [], CppBuilder.build

    def build(builder):
        texts = [Path(word).read_text() for word in shlex.split(builder.get_command_line()) if word.endswith(".cpp")]
        sources.extend(text for text in texts if "PyInit_kernel" in text)
        stock(builder)

    monkeypatch.setattr(CppBuilder, "build", build)
    torch.compiler.reset()
    return sources


def forget_what_is_loaded():
    torch.compiler.reset()
    PyCodeCache.cache_clear()
    CppPythonBindingsCodeCache.cache_clear()


def four_kernels(x, divisors):
    return (((x.sin() @ x).cos() @ x).tanh() @ x).long() // divisors


def operands(divisor=3):
    return torch.arange(16.0).view(4, 4), torch.full((4,), divisor)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_graphs_kernels_take_one_run_a_thread_and_each_is_cached_by_itself(built, threads):
    with fresh_cache(), config.patch(compile_threads=threads):
        compiled = inductor_detops.compile(four_kernels)
        assert torch.equal(compiled(*operands()), four_kernels(*operands()))
        assert [source.count("kernel_py(") for source in built] == [4 // threads] * threads
        if torch.__version__ >= "2.14":  # In 2.11 Inductor leaves a division by zero to end the process.
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                compiled(*operands(0))

        forget_what_is_loaded()
        assert torch.equal(torch.compile(four_kernels)(*operands()), four_kernels(*operands()))
        assert len(built) == threads


@pytest.mark.slow
def test_a_file_system_without_hard_links_gets_copies(built, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    with fresh_cache(), config.patch(compile_threads=1):
        assert torch.equal(inductor_detops.compile(four_kernels)(*operands()), four_kernels(*operands()))
    assert len(built) == 1


@pytest.mark.slow
def test_kernels_that_fail_together_are_built_one_by_one(built, monkeypatch, caplog):
    monkeypatch.setattr(joined_builds, "_joined", lambda _: "#error no")
    with fresh_cache(), config.patch(compile_threads=1):
        assert torch.equal(inductor_detops.compile(four_kernels)(*operands()), four_kernels(*operands()))
    assert len(built) == 4 and "4 C++ kernels are built one by one" in caplog.text


def suppress(count, threshold):
    draw = Draw(count)
    boxes, scores = draw.scattered_boxes(count).float(), draw.scores(count).float()

    def model(boxes, scores):
        return torchvision.ops.nms(boxes, scores, threshold)

    torch.compiler.reset()
    keep, kernels = run_and_list_kernels(inductor_detops.compile(model), boxes, scores)
    assert kernels == ["nms"] and torch.equal(keep, model(boxes, scores))


def test_our_kernel_serves_other_sizes_and_options(built):
    suppress(50, 0.5)
    built.clear()
    forget_what_is_loaded()
    suppress(70, 0.3)
    assert not built


def test_our_kernel_is_started_while_the_graph_is_lowered(monkeypatch):
    started, asked = [], []
    monkeypatch.setattr(early_builds, "_in_the_background", lambda *args, **_: started.append(args))
    monkeypatch.setattr(early_builds, "_prepared", True)
    with inductor_detops.enable(), config.patch(compile_threads=2, fx_graph_cache=False):
        stock = builds.AsyncCompile.cpp_pybinding
        with monkeypatch.context() as patch:
            patch.setattr(builds.AsyncCompile, "cpp_pybinding", lambda *args: asked.append(args[1:]) or stock(*args))
            suppress(50, 0.5)
    assert len(started) == 1 and started == asked


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_detectors_longest_builds_are_foreseen_in_the_words_that_it_asks_for(monkeypatch, autocast):
    from tests.detectors import photograph, small_faster_rcnn

    foreseen, asked, stock = [], [], builds.AsyncCompile.cpp_pybinding
    monkeypatch.setitem(vars(choice), "onednn_is_faster", lambda _: False)
    monkeypatch.setattr(foreseen_builds, "start_builds_in_turn", foreseen.extend)
    forget_what_is_loaded()
    with inductor_detops.enable(), config.patch(fx_graph_cache=False), monkeypatch.context() as patch:
        patch.setattr(builds.AsyncCompile, "cpp_pybinding", lambda *args: asked.append(args[1:]) or stock(*args))
        with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            torch.compile(small_faster_rcnn())([photograph(size=(200, 300))])
    assert len(foreseen) == 2 and all(kernel in asked for kernel in foreseen)


@pytest.mark.parametrize(
    ("options", "is_early"),
    [({}, True), ({"backend": "eager"}, False), ({"options": {"cpp.simdlen": 256}}, False)],
)
def test_the_toolchain_is_prepared_only_if_it_is_the_one_that_will_be_used(monkeypatch, options, is_early):
    monkeypatch.setattr(early_builds, "_prepared", False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    torch.compiler.reset()
    with config.patch(compile_threads=2):
        inductor_detops.compile(lambda x: x.view(-1), **options)(torch.ones(2, 2))
    assert early_builds._prepared == is_early


def test_ctrl_c_does_not_end_a_probe_in_the_background(monkeypatch):
    def interrupted():
        script = "import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), 2)"
        statuses.append(subprocess.run([sys.executable, "-Sc", script]).returncode)

    statuses = []
    monkeypatch.setattr(builds, "load_later", lambda *_, submit_fn: (interrupted(), submit_fn(interrupted)))
    with config.patch(compile_threads=2):
        early_builds._in_the_background([], "a kernel").result()
    assert statuses == [0, -signal.SIGINT]


@pytest.mark.slow
def test_an_early_build_that_failed_is_tried_again(monkeypatch):
    def killed(_):
        raise RuntimeError("out of memory")

    types, source = ["float*"], f'// {time.time()}\nextern "C" void kernel(float* x) {{ *x = 7; }}'
    with config.patch(compile_threads=2):
        early_builds._in_the_background([], "").result()
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
            patch.setattr(CppBuilder, "build", killed)
            early_builds._in_the_background(types, source).result()
    builds.load_later(types, source)()(x := torch.zeros(1))
    assert x == 7


def test_a_frame_that_fails_leaves_no_probe_running(monkeypatch):
    finished = []
    monkeypatch.setattr(early_builds, "_prepared", False)
    monkeypatch.setattr(early_builds, "_will_build", lambda _: True)
    monkeypatch.setattr(builds, "load_later", lambda *_, **__: finished.append(time.sleep(0.2)))
    with config.patch(compile_threads=2), pytest.raises(ZeroDivisionError):
        early_builds._preparing(lambda compiler_fn: 1 / 0, None)
    assert finished


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(builds, "load_later", lambda *_, **__: None)
    with config.patch(compile_threads=2):
        early_builds._in_the_background([], "").result()
        parents = builds.AsyncCompile.pool()
        if not (child := os.fork()):
            os._exit(builds.AsyncCompile.pool() is parents)
    assert os.waitpid(child, 0)[1] == 0


def test_inductors_log_of_kernels_has_those_that_are_joined(monkeypatch):
    logged = []
    monkeypatch.setattr(builds.kernel_code_log, "info", lambda _, source: logged.append(source))
    monkeypatch.setattr(builds, "load_later", lambda *_, **__: None)
    joined_builds._put_off(None, builds.AsyncCompile(), [], "a kernel")
    assert logged == ["a kernel"]


@pytest.mark.skipif(not cpu_vec_isa.x86_isa_checker(), reason="other CPUs have no probes")
def test_probes_end_at_the_first_instruction_set_that_works(enabled, monkeypatch):
    probed = set()

    class Instructions(str):
        def __bool__(self):
            probed.add(sets.index(self))
            return self != "avx2 avx2"

    sets = [Instructions(name) for name in ("unknown", "avx2 avx2", "avx2", "avx2 avx2 avx2")]
    monkeypatch.setattr(cpu_vec_isa, "supported_vec_isa_list", sets)
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    assert cpu_vec_isa.pick_vec_isa() is sets[2] and probed == {1, 2}
    working = cpu_vec_isa.valid_vec_isa_list()
    assert (len(working), working[-1], working[:1]) == (2, sets[3], [sets[2]])


def detect_and_count(width):
    from tests.detectors import photograph, small_faster_rcnn

    with torch.no_grad():
        inductor_detops.compile(small_faster_rcnn())([photograph(size=(200, width))])
    print(inductor_detops.__file__, counters["inductor"]["fxgraph_cache_miss"])


@pytest.mark.slow
def test_an_edit_of_our_python_builds_nothing_and_another_size_none_of_our_kernels(tmp_path):
    shutil.copytree(ROOT / "inductor_detops", tmp_path / "inductor_detops")
    cache = tmp_path / "cache"
    env = os.environ | {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": str(cache)}

    def libraries_after(width):
        script = f"from tests.compile_time.test_builds import detect_and_count; detect_and_count({width})"
        file, misses = run_python(script, cwd=tmp_path, env=env).split()
        assert Path(file).is_relative_to(tmp_path) and misses == "1"
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.main.so")}

    def ours(libraries):
        return {path: time for path, time in libraries.items() if "detops::" in path.with_suffix(".cpp").read_text()}

    first = libraries_after(300)
    with (tmp_path / "inductor_detops/lowerings/nms.py").open("a") as file:
        file.write("EDITED = True\n")
    assert libraries_after(300) == first and len(ours(first)) >= 3
    assert ours(libraries_after(150)) == ours(first)
