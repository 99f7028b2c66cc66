"""``gpu_kernels="auto"``: the trial of a kernel, the process that it runs in, and what becomes of the result."""

import logging
import textwrap

import pytest
import torch
import triton
import triton.language as tl

from inductor_detops import Settings, lowerings
from inductor_detops.activation import cache_key
from inductor_detops.gpu import results, trial
from inductor_detops.gpu.results import TrialResult
from inductor_detops.ops.definition import DEFINITIONS
from tests.gpu_kernels.inputs import KERNELS, deterministic
from tests.gpu_kernels.interpreter import InterpreterHost
from tests.gpu_kernels.targets import TARGETS, compile_for
from tests.samples.implementations import TINY, redefine

ALIGN, NMS, PASTE = "torchvision::roi_align", "torchvision::nms", "detops::paste_masks"
CUDA = torch.device("cuda", 0)


def clock(*milliseconds):
    """Ours is timed first."""
    readings = iter(milliseconds)

    def read(call):
        call()
        return next(readings)

    return read


def judged(name, host=None, times=(1.0, 1.0)):
    return trial.judge(name, host or InterpreterHost(), TINY, clock(*times))


@pytest.mark.parametrize("name", results.trial_names())
def test_every_kernel_passes_its_trial(enabled, name):
    with deterministic(name.endswith(results.DETERMINISTIC)):
        result = judged(name.removesuffix(results.DETERMINISTIC))
    assert result == TrialResult(True, "it took 1.000 ms, and the fallback 1.000 ms.")


def test_a_slower_kernel_is_refused(enabled):
    assert judged(ALIGN, times=(1.1, 1.0)) == TrialResult(False, "it took 1.100 ms, and the fallback 1.000 ms.")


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


def test_a_full_gpu_is_not_held_against_a_kernel(enabled, monkeypatch):
    def starved(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    redefine(monkeypatch, NMS, triton=starved)
    assert judged(NMS) == TrialResult(
        False, "it failed to build or to run. OutOfMemoryError: CUDA out of memory.", False
    )


def test_a_right_kernel_is_kept_when_the_fallback_fails(enabled, monkeypatch):
    def missing(*_):
        raise NotImplementedError("No kernel.")

    redefine(monkeypatch, NMS, on_gpu=missing)
    assert judged(NMS) == TrialResult(True, "it is right, and the fallback failed. NotImplementedError: No kernel.")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One GPU that is in use, and an empty cache."""
    monkeypatch.setattr(results, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(results, "_by_model", {})
    for name, value in {
        "is_initialized": True,
        "current_device": 0,
        "device_count": 1,
        "get_device_name": "G1",
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.fixture
def trials(machine, monkeypatch):
    """Stands in for the process. It accepts what is not in ``refused``, and lists the names that it was asked for."""

    def run(_device, path, names):
        run.asked.append(names)
        with open(path, "w") as file:
            file.writelines(results.as_line(name, run.refused.get(name, TrialResult(True, "fine."))) for name in names)

    run.asked, run.refused = [], {}
    monkeypatch.setattr(results, "_run_process", run)
    return run


def path_of(name, gpu_kernels="auto"):
    return (
        "Triton" if lowerings.choose(DEFINITIONS[name], CUDA, Settings(gpu_kernels=gpu_kernels)).is_ours else "fallback"
    )


def test_a_refused_kernel_is_not_used_and_the_log_says_why(trials, caplog):
    trials.refused = {ALIGN: TrialResult(False, "its result is wrong.")}
    with caplog.at_level(logging.WARNING, "inductor_detops.gpu"):
        assert (path_of(ALIGN), path_of(NMS)) == ("fallback", "Triton")
    assert f"{ALIGN} on G1 does not use its Triton kernel: its result is wrong." in caplog.messages


def test_the_deterministic_kernel_has_a_result_of_its_own(trials):
    name = "torchvision::_roi_align_backward"
    trials.refused = {name + results.DETERMINISTIC: TrialResult(False, "slow.")}
    assert path_of(name) == "Triton"
    with deterministic():
        assert (path_of(name), path_of(ALIGN)) == ("fallback", "Triton")


def test_the_other_settings_try_nothing(trials):
    assert (path_of(NMS, "triton"), path_of(NMS, "torchvision")) == ("Triton", "fallback")
    cache_key.cache_key(Settings(gpu_kernels="triton"))
    assert not trials.asked


def test_a_process_that_has_not_touched_the_gpu_tries_nothing(trials, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    cache_key.cache_key(Settings())
    assert not trials.asked


def in_a_new_process():
    results._by_model.clear()
    return cache_key.cache_key(Settings())


def test_results_are_kept_for_each_model_and_version(trials, monkeypatch):
    assert in_a_new_process() == in_a_new_process()
    assert trials.asked == [results.trial_names()]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "G2")
    in_a_new_process()
    monkeypatch.setattr(results, "_versions", lambda: "another")
    in_a_new_process()
    assert len(trials.asked) == 3


def test_a_passing_refusal_is_tried_again_and_changes_the_cache_key(trials):
    trials.refused = {NMS: TrialResult(False, "no memory.", lasting=False)}
    first = in_a_new_process()
    trials.refused = {}
    assert in_a_new_process() != first
    assert trials.asked[1:] == [[NMS]]


def test_a_damaged_record_is_repaired(trials, tmp_path):
    key = in_a_new_process()
    (record,) = tmp_path.rglob("*.jsonl")
    record.write_bytes(b"\xff[1]\n7\n" + record.read_bytes()[:-9])
    assert in_a_new_process() == key
    assert trials.asked[1:] == [results.trial_names()[-1:]]


def test_a_process_that_cannot_start_refuses_all_and_keeps_nothing(machine, tmp_path):
    """The real process, asked for a GPU that no machine has."""
    found = results.results_for(torch.device("cuda", 99))
    assert not any(result.accepted for result in found.values())
    assert found[NMS].reason.startswith("its trial could not start (") and "Error" in found[NMS].reason
    assert [record.read_text() for record in tmp_path.rglob("*.jsonl")] == [""]


@pytest.mark.slow
def test_a_trial_that_crashes_or_hangs_costs_only_its_own_kernel(machine, monkeypatch, tmp_path):
    (tmp_path / "unruly.py").write_text(
        textwrap.dedent(f"""
            import os, time
            from inductor_detops.gpu import trial

            def decide(name):
                if name == {NMS!r}:
                    os._exit(139)
                if name == {PASTE!r}:
                    time.sleep(600)
                return trial.TrialResult(True, "fine.")

            def main(device, results, names):
                trial._SECONDS_FOR_ONE = 2
                trial.run_trials(results, names, decide, lambda: None)
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(results, "_MAIN", "unruly")
    refused = {name: result.reason for name, result in results.results_for(CUDA).items() if not result.accepted}
    assert refused == dict.fromkeys([NMS, PASTE], "its trial hung or ended the process.")
