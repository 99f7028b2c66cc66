"""Packages for a stated level of x86-64, and the check that every package makes of the CPU that loads it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.ops import nms
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops._compat import toolchain
from inductor_detops._core.cpu_levels import level_of
from inductor_detops.activation import stated_cpu
from inductor_detops.cli import label, saving
from inductor_detops.torch_fixes import package_cpu
from tests.compiling import ROOT
from tests.deploy.alone import assert_as_eager, build_package, kernels_in, pictures_for, reloaded, sources_of
from tests.deploy.emulated import cpu_flags, missing_in, needs_qemu, on_x86, run_on
from tests.detectors import photograph, small_mask_rcnn

pytestmark = on_x86
HEADER = Path(package_cpu.__file__).with_suffix(".h")
AVX512 = ["AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"]
V3 = ["LZCNT", "MOVBE", "BMI", "BMI2", "AVX", "AVX2", "F16C", "FMA"]
SIZE = (40, 56)


class Layers(nn.Module):
    """A layer that is ours, one that is oneDNN's and one that is MKL's, and NMS."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ours, self.dilated, self.linear = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, dilation=5), nn.Linear(8, 5)

    def forward(self, images):
        rows = self.dilated(self.ours(images[0][None]).relu()).sigmoid().flatten(2)[0].T
        rows = self.linear(rows[:: len(rows) // 20].contiguous()).float()
        boxes = 5.0 * (torch.arange(len(rows))[:, None] // 2) + torch.tensor([0, 0, 8, 8])
        keep = nms(boxes, rows[:, 0], 0.5)
        return [{"boxes": boxes[keep], "scores": rows[keep, 0], "labels": keep}]


def program_for(cpu, dtype=torch.float32):
    model, image = Layers().eval().to(dtype), photograph("coffee", SIZE).to(dtype)
    return inductor_detops.export(model, [image], fixed_size=True, cpu=cpu)


def test_the_level_travels_with_the_program():
    program = program_for("x86-64-v3")
    for later in (reloaded(program), reloaded(inductor_detops.decompose(program)), program.run_decompositions({})):
        assert level_of(later.module()) == "x86-64-v3"


@pytest.mark.parametrize("cpu", ["haswell", "x86-64-v5", "", 3, ["x86-64-v3"]])
def test_an_unknown_level_is_refused(cpu):
    with pytest.raises(ValueError, match="but must be one of x86-64-v2, x86-64-v3, x86-64-v4, or None"):
        program_for(cpu)


@torch.no_grad()  # Otherwise Inductor does not freeze.
def test_the_build_follows_the_level_and_leaves_nothing_behind(enabled, tmp_path):
    before = toolchain.vector_instructions()
    source, flags = sources_of(program_for("x86-64-v3"), tmp_path / "v3.pt2", freezing=True)
    assert [flag for flag in flags if flag.startswith("-m")] == ["-march=x86-64-v3", "-mavx2", "-mfma", "-mf16c"]
    assert "x0+=static_cast<int64_t>(8L)" in source and "+=static_cast<int64_t>(16L)" not in source
    assert "cpp_detops_convolution" in source and 'detops_cpu::check("x86-64-v3")' in source
    assert "cached_torch_layout__mkldnn" not in source and "_mkl_linear" not in source
    assert toolchain.vector_instructions() == before


@pytest.mark.slow
@torch.no_grad()
def test_builds_with_and_without_a_level_take_turns(enabled, tmp_path):
    for turn, cpu in enumerate(["x86-64-v3", None, "x86-64-v3"]):
        source, flags = sources_of(program_for(cpu), tmp_path / f"{turn}.pt2", freezing=True)
        assert f"-march={cpu or 'native'}" in flags and ("cached_torch_layout__mkldnn" in source) == (cpu is None)


def test_what_cannot_be_built_here_is_refused(enabled, monkeypatch, tmp_path):
    program = program_for("x86-64-v4")
    monkeypatch.setattr(stated_cpu.cpu_vec_isa, "x86_isa_checker", lambda: ["avx2"])
    with pytest.raises(RuntimeError, match="max_autotune would run code for x86-64-v4"):
        sources_of(program, tmp_path / "model.pt2", max_autotune=True)
    monkeypatch.setattr(stated_cpu.platform, "machine", lambda: "aarch64")
    with pytest.raises(RuntimeError, match="must be built on x86-64 Linux, but this is aarch64"):
        sources_of(program, tmp_path / "model.pt2")


def checker(folder, *flags):
    """A program that makes a package's check, and whose static initialiser says that it ran."""
    main = """
        static int announced = puts("initialised");
        DETOPS_ON_ANY_CPU int main() try { detops_cpu::check("a test"); } catch (const std::exception& error) {
          puts(error.what());
        }
    """
    command = [toolchain.find_compiler(), "-O1", "-fPIE", "-pie", "-DDETOPS_IS_A_LIBRARY", *flags, "-xc++", "-"]
    subprocess.run([*command, "-o", folder / "check"], input=HEADER.read_text() + main, text=True, check=True)
    return folder / "check"


def test_the_check_agrees_with_linux_and_stops_static_initialisers(tmp_path):
    assert subprocess.check_output(checker(tmp_path, "-march=native"), text=True) == "initialised\n"
    # Linux lists only what it knows, and some of the newest not at all.
    unlisted = {"AVXIFMA", "AVXVNNIINT8", "AVXNECONVERT", "AVXVNNIINT16", "AVX10_2", "AMX_FP16", "APX_F"}
    names = [name for name in re.findall(r"\{DETOPS_USES\((\w+)\)", HEADER.read_text()) if name not in unlisted]
    printed = subprocess.check_output(checker(tmp_path, *(f"-D__{name}__=1" for name in names)), text=True)
    assert printed.startswith(package_cpu.REFUSAL)  # No CPU has both XOP and AVX-512.
    assert missing_in(printed) == [name for name in names if name.replace("_", "") not in cpu_flags()]


@needs_qemu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "cpu", "missing"),
    [
        ("x86-64-v2", "Nehalem", []),
        ("x86-64-v2", "core2duo", ["SSE4_1", "SSE4_2", "POPCNT"]),
        ("x86-64-v3", "Haswell", []),
        ("x86-64-v3", "Haswell,-xsave", ["AVX", "AVX2", "F16C", "FMA"]),
        ("x86-64-v3", "SandyBridge", [name for name in V3 if name != "AVX"]),
        ("x86-64-v4", "Haswell", AVX512),
        ("x86-64-v4", "Nehalem", V3 + AVX512),
    ],
)
def test_the_check_names_what_a_cpu_lacks(tmp_path, level, cpu, missing):
    done = run_on(cpu, checker(tmp_path, f"-march={level}"))
    assert done.returncode == 0, done.stderr
    assert missing_in(done.stdout) == missing if missing else done.stdout == "initialised\n"


_LOAD_AND_RUN = """
import sys
sys.modules["torchvision"] = sys.modules["inductor_detops"] = None
import torch, torch._inductor

outcomes = {}
for name, calls in torch.load("calls.pt").items():
    try:
        run = torch._inductor.aoti_load_package(f"{name}.pt2")
    except RuntimeError as error:
        outcomes[name] = str(error)
    else:
        outcomes[name] = {case: run(*args) for case, args in calls.items()}
torch.save(outcomes, "outcomes.pt")
"""


def outcomes_on(cpu, folder, calls):
    """For each package the results of its calls, or why it does not load. Importing torch there takes long."""
    torch.save(calls, folder / "calls.pt")
    env = {**os.environ, "OPENBLAS_CORETYPE": "Prescott"}  # On a Nehalem, NumPy's own choice ends its import.
    done = run_on(cpu, sys.executable, "-c", _LOAD_AND_RUN, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(folder / "outcomes.pt"), done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a package of `Layers` for v4, with the command's label, and then one for v2 from the same cache."""
    folder = tmp_path_factory.mktemp("levels")
    saving.WRITERS["pt2"](program_for("x86-64-v4"), label.Label(), folder / "v4.pt2")
    with inductor_detops.enable():
        build_package(program_for("x86-64-v2"), folder / "v2.pt2")
    return folder


@needs_qemu
@pytest.mark.slow
@torch.no_grad()
def test_on_a_haswell(enabled, folder):
    model, image = small_mask_rcnn(box_score_thresh=0.25), photograph("astronaut", SIZE)
    program = inductor_detops.export(model, [photograph("coffee", (200, 300))], cpu="x86-64-v3")
    assert kernels_in(build_package(program, folder / "v3.pt2")) >= {"convolution", "nms", "paste_masks", "roi_align"}
    with torch._inductor.config.patch(freezing=True):
        build_package(reloaded(program_for("x86-64-v3")), folder / "frozen.pt2")
    build_package(program_for("x86-64-v3", torch.bfloat16), folder / "half.pt2")
    build_package(program_for(None), folder / "native.pt2")
    pictures, one = pictures_for(model, (100, 150), (166, 111)), {"one": ([image],)}
    calls = {"v4": {}, "native": {}, "v3": pictures, "frozen": one, "half": {"one": ([image.bfloat16()],)}}
    outcomes, _ = outcomes_on("Haswell", folder, calls)

    assert "built for x86-64-v4" in outcomes["v4"] and missing_in(outcomes["v4"]) == AVX512
    if "AVX512F" in cpu_flags():
        assert {*AVX512} <= {*missing_in(outcomes["native"])}
    assert_as_eager(model, pictures, outcomes["v3"])
    torch.testing.assert_close(outcomes["frozen"]["one"], Layers()([image]))
    scores = Layers().bfloat16()([image.bfloat16()])[0]["scores"]
    torch.testing.assert_close(outcomes["half"]["one"][0]["scores"].bfloat16(), scores.bfloat16())


@needs_qemu
@pytest.mark.slow
@torch.no_grad()
def test_on_a_cpu_without_avx(folder):
    images = [photograph("astronaut", SIZE)]
    outcomes, printed = outcomes_on("Nehalem", folder, {"v4": {}, "v2": {"one": (images,)}})
    assert missing_in(outcomes["v4"]) == V3 + AVX512 and "mismatch" not in printed
    torch.testing.assert_close(outcomes["v2"]["one"], Layers()(images))


@needs_qemu
@pytest.mark.slow
def test_the_command_names_what_is_missing(folder):
    to_pil_image(photograph("astronaut", SIZE)).save(picture := folder / "photo.png")
    arguments = "run", picture, "--model", folder / "v4.pt2", "--out", folder
    done = run_on("Haswell", sys.executable, "-m", "inductor_detops", *arguments, cwd=ROOT)
    assert done.returncode == 2 and missing_in(done.stderr) == AVX512
    assert re.fullmatch(
        "detops: cannot run .*v4.pt2: it was built for x86-64-v4.*--cpu.*", done.stderr.splitlines()[-1]
    )
