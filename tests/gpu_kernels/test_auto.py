"""``gpu_kernels="auto"``: the trial of a kernel, the process that it runs in, and what becomes of the result."""

import logging
import subprocess
import textwrap
import types

import pytest
import torch
import torchvision
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import inductor_detops
from inductor_detops import Settings, lowerings
from inductor_detops.activation import cache_key
from inductor_detops.gpu import process, records, results, speeds, trial
from inductor_detops.gpu.records import DETERMINISTIC, TrialResult
from inductor_detops.ops.definition import DEFINITIONS
from inductor_detops.ops.selection import Choice
from tests.gpu_kernels.inputs import KERNELS, deterministic
from tests.gpu_kernels.interpreter import InterpreterHost
from tests.gpu_kernels.targets import TARGETS, compile_for
from tests.gpu_kernels.wrappers import cuda_wrapper, kernels_called
from tests.samples.implementations import TINY, redefine, workload

ALIGN, NMS, PASTE = "torchvision::roi_align", "torchvision::nms", "detops::paste_masks"
BACKWARD = "torchvision::_roi_align_backward"
CUDA = torch.device("cuda", 0)
RIGHT, WRONG = TrialResult(True, "its result is right."), TrialResult(False, "its result is wrong.")
PASSING = TrialResult(False, "no memory.", lasting=False)


def judged(name, host=None):
    return trial.judge(name, host or InterpreterHost(), TINY)


@pytest.mark.parametrize("name", results.kernel_names())
def test_every_kernel_passes_its_trial(enabled, name):
    assert judged(name) == RIGHT


@pytest.mark.parametrize(
    ("name", "mistake"),
    [(ALIGN, lambda *args: (*args[:-1], True)), (NMS, lambda *args: (*args[:-1], 0.9))],
    ids=["half a cell off", "too many survivors"],
)
def test_a_wrong_kernel_is_refused(enabled, monkeypatch, name, mistake):
    right = KERNELS[name]
    redefine(monkeypatch, name, triton=lambda *args: right(*mistake(*args)))
    result = judged(name)
    assert not result.accepted and result.lasting and result.reason.startswith("its result is wrong.")


@pytest.mark.parametrize(("threshold", "width"), [(0.3, 6), (0.55, 11), (0.6, 12)])
def test_a_tie_with_the_threshold_is_judged_as_the_cpu_decides_it(enabled, monkeypatch, threshold, width):
    boxes, scores = torch.tensor([[0.0, 0, 20, 1], [0, 0, width, 1]]), torch.tensor([1.0, 0.5])
    redefine(monkeypatch, NMS, sample=lambda _: (boxes, scores, threshold))
    assert judged(NMS) == RIGHT
    as_on_cuda = float(torch.tensor(threshold))
    redefine(monkeypatch, NMS, triton=lambda *args: KERNELS[NMS](*args[:-1], as_on_cuda))
    assert not judged(NMS).accepted


@triton.jit
def unbuildable(output):
    tl.store(output + tl.arange(0, 3), 0)


class BuildingHost(InterpreterHost):
    def run(self, launch):
        compile_for(launch, TARGETS["sm_80"])
        super().run(launch)


def test_a_kernel_that_fails_to_build_is_refused(enabled, monkeypatch):
    redefine(
        monkeypatch, NMS, triton=lambda host, boxes, *_: host.launch(unbuildable, 1, writes=["output"], output=boxes)
    )
    result = judged(NMS, BuildingHost())
    assert not result.accepted and result.lasting
    assert "failed to build" in result.reason and "power of 2" in result.reason


@pytest.mark.parametrize(
    ("error", "lasting"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), False),
        (RuntimeError("Triton Error [CUDA]: out of memory"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False),
        (RuntimeError("Failed to find C compiler."), False),
        (subprocess.CalledProcessError(1, "gcc"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), True),
    ],
    ids=str,
)
def test_only_a_fault_of_the_kernels_own_is_held_against_it(enabled, monkeypatch, error, lasting):
    def fail(*_):
        raise error

    redefine(monkeypatch, NMS, triton=fail)
    assert judged(NMS) == TrialResult(False, f"it failed to build or to run. {type(error).__name__}: {error}", lasting)


def new_process():
    results._known = results._Knowledge()
    torch.compiler.reset()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One GPU that is in use, and no record."""
    monkeypatch.setattr(records, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(results, "_known", results._Knowledge())
    monkeypatch.setattr(results, "_model", lambda _: "G1")
    monkeypatch.setattr(speeds, "architecture", lambda _: "sm_1")


@pytest.fixture
def key(machine, monkeypatch):
    def compute():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            return cache_key.cache_key(Settings())

    return compute


@pytest.fixture
def trials(machine, monkeypatch):
    """Stands in for the process. It accepts what is not in ``refused``, and lists what each process was asked."""
    state = types.SimpleNamespace(asked=[], refused={}, running=0)

    class Process:
        def __init__(self, _device):
            self.asked = []
            state.running += 1

        def run(self, name):
            state.asked += [] if self.asked else [self.asked]
            self.asked.append(name)
            return state.refused.get(name, RIGHT)

        def close(self):
            state.running -= 1

    monkeypatch.setattr(results, "TrialProcess", Process)
    return state


def choice(name, gpu_kernels="auto"):
    return lowerings.choose(DEFINITIONS[name], CUDA, Settings(gpu_kernels=gpu_kernels))


def test_each_trial_is_a_line_in_the_log_and_a_refused_kernel_is_not_used(trials, caplog):
    trials.refused = {ALIGN: WRONG}
    with caplog.at_level(logging.INFO, "inductor_detops.gpu"):
        for _ in range(2):
            assert choice(ALIGN) == ("torchvision", "its Triton kernel did not pass its trial (its result is wrong)")
            assert choice(NMS).is_ours
    assert [record[1:] for record in caplog.record_tuples] == [
        (logging.WARNING, f"The trial of {ALIGN} on G1: its result is wrong."),
        (logging.INFO, f"The trial of {NMS} on G1: its result is right."),
    ]


def test_a_graph_tries_the_kernels_that_it_uses_in_one_process(trials):
    features, rois, *_ = workload(ALIGN, TINY)

    def function(features, rois, scores):
        return torchvision.ops.roi_align(features, rois, 2), torchvision.ops.nms(rois[:, 1:], scores, 0.5)

    trials.refused = {ALIGN: WRONG}
    with inductor_detops.enable():
        source = cuda_wrapper(function, features, rois, torch.rand(len(rois)))
    assert [sorted(asked) for asked in trials.asked] == [[NMS, ALIGN]] and not trials.running
    assert kernels_called(source) and "detops_roi_align" not in kernels_called(source)


def test_the_deterministic_kernel_has_a_result_of_its_own(trials):
    trials.refused = {BACKWARD + DETERMINISTIC: WRONG}
    assert choice(BACKWARD).is_ours
    with deterministic():
        assert (choice(BACKWARD).is_ours, choice(ALIGN).is_ours) == (False, True)


def test_the_other_settings_try_nothing(trials):
    assert (choice(NMS, "triton").path, choice(NMS, "torchvision").path) == ("Triton", "torchvision")
    assert not trials.asked


def test_a_kernel_that_the_table_calls_slower_is_neither_tried_nor_used(trials, monkeypatch):
    monkeypatch.setattr(speeds, "SPEED_UPS", {"sm_1": {NMS: 0.5, ALIGN: 1.5}, "sm_2": {PASTE: 0.5}})
    assert choice(NMS) == ("torchvision", "on sm_1 its Triton kernel has 0.50 times the speed of the fallback")
    assert choice(NMS, "triton").is_ours and choice(ALIGN).is_ours and choice(PASTE).is_ours
    assert trials.asked == [[ALIGN], [PASTE]]


@pytest.mark.parametrize(("hip", "name"), [(None, "sm_90"), ("7.0", "gfx942")])
def test_the_name_of_an_architecture(monkeypatch, hip, name):
    card = types.SimpleNamespace(major=9, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert speeds.architecture(CUDA) == name


def test_the_key_tries_nothing_and_changes_only_with_the_model_and_its_wrong_kernels(trials, key, monkeypatch):
    first = key()
    assert not trials.asked
    trials.refused = {ALIGN: WRONG, PASTE: PASSING}
    choice(NMS), choice(PASTE)
    assert key() == first
    choice(ALIGN)
    second = key()
    new_process()
    assert key() == second != first
    monkeypatch.setattr(results, "_model", lambda _: "G2")
    assert key() not in (first, second)


def test_results_are_kept_for_each_model_and_version(trials, monkeypatch):
    def tried_again():
        new_process()
        trials.asked.clear()
        choice(NMS)
        return bool(trials.asked)

    assert tried_again() and not tried_again()
    monkeypatch.setattr(results, "_model", lambda _: "G2")
    assert tried_again()
    monkeypatch.setattr(records, "_versions", lambda: "another")
    assert tried_again()


def test_a_damaged_record_is_tried_again(trials, tmp_path):
    choice(NMS), choice(ALIGN)
    (record,) = tmp_path.rglob("*.jsonl")
    record.write_bytes(b"\xff[1]\n7\n" + record.read_bytes()[:-9])
    for _ in range(2):
        new_process()
        assert choice(NMS).is_ours and choice(ALIGN).is_ours
    assert trials.asked[2:] == [[ALIGN]]


@pytest.mark.parametrize("name", [ALIGN, pytest.param(BACKWARD, marks=pytest.mark.slow)])
def test_a_passing_failure_is_kept_neither_on_record_nor_in_a_cached_graph(trials, monkeypatch, name):
    """Through the real caches, so on CPU tensors, for which torchvision's kernel and the decomposition stand in."""

    def choose(op, device, settings):
        return Choice("torchvision" if results.objection(op, CUDA) else "decomposition", "pretended")

    def falls_back():
        new_process()
        counters.clear()
        with torch.autograd.profiler.profile() as profile:
            pooled = inductor_detops.compile(lambda features: torchvision.ops.roi_align(features, rois, 2))(features)
            if name == BACKWARD:
                pooled.backward(pooled.detach())
        twin = f"detops::_decomposed_{DEFINITIONS[name].short_name}"
        return twin not in {event.name for event in profile.function_events}

    features, rois, *_ = workload(ALIGN, TINY)
    features.requires_grad_(name == BACKWARD)
    monkeypatch.setattr(lowerings, "choose", choose)
    with fresh_cache():
        trials.refused = {name: PASSING}
        assert falls_back() and not counters["aot_autograd"]["autograd_cache_saved"]
        trials.refused = {}
        assert not falls_back()
        assert not falls_back() and counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert [asked for asked in trials.asked if name in asked] == [[name], [name]]


def test_a_process_that_cannot_use_the_gpu_starts_once_and_leaves_no_record(machine, monkeypatch, tmp_path):
    """The real process, asked for a GPU that no machine has."""
    starts, start = [], process.TrialProcess._start
    monkeypatch.setattr(process.TrialProcess, "_start", lambda self: starts.append(self) or start(self))
    with results.one_round():
        first, second = (results.result_of(name, torch.device("cuda", 99)) for name in (NMS, ALIGN))
    assert first == second and not first.accepted and len(starts) == 1
    assert first.reason.startswith("it could not start: ") and "Error" in first.reason
    assert not list(tmp_path.rglob("*.jsonl"))


@pytest.mark.slow
def test_a_trial_that_crashes_hangs_or_spoils_the_device_costs_only_its_own_kernel(machine, monkeypatch, tmp_path):
    (tmp_path / "unruly.py").write_text(
        textwrap.dedent("""
            import os, resource, signal, time
            from inductor_detops.gpu import trial

            spoiled = []

            def decide(name):
                print("a library's remark", end="")
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                if name.startswith("SIG"):
                    os.kill(os.getpid(), getattr(signal, name))
                time.sleep(600 * (name == "hangs"))
                spoiled.extend([name] * (name == "spoils"))
                return trial.TrialResult(name != "spoils", str(os.getpid()))

            def use_device():
                assert not spoiled

            def main(device):
                trial.serve(decide, use_device)
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "_MAIN", "unruly")
    found = {}
    with results.one_round():
        for name in ("first", "hangs", "SIGSEGV", "SIGKILL", "spoils", "next", "last"):
            monkeypatch.setattr(process, "_SECONDS_FOR_ONE", 2 if name == "hangs" else 180)
            found[name] = results.result_of(name, CUDA)
    assert [name for name, result in found.items() if result.accepted] == ["first", "next", "last"]
    assert list(records.read("G1")) == ["first", "SIGSEGV", "spoils", "next", "last"]
    assert found["spoils"].reason != found["next"].reason == found["last"].reason
