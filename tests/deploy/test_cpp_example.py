"""``examples/cpp``, built with CMake against the installed torch."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import inductor_detops
from inductor_detops.zoo.pictures import load_picture
from tests.cli.own import Whole
from tests.compiling import ROOT
from tests.deploy.alone import build_package, reloaded
from tests.deploy.emulated import missing_in, needs_qemu, run_on
from tests.detectors import assert_same_detections, photograph, small_fcos

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.fixture(scope="module")
def detect(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    configure = ["-S", ROOT / "examples/cpp", "-B", build, f"-DTORCH_ROOT={Path(torch.__file__).parent}"]
    for arguments in (configure, ["--build", build]):
        done = run("cmake", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    return build / "detect"


@torch.no_grad()
def test_it_prints_eagers_detections(enabled, detect, tmp_path):
    model, picture = small_fcos(), tmp_path / "picture.ppm"
    # A program that comes from a file has lost its hints for Inductor, and has to compile all the same.
    program = reloaded(inductor_detops.export(model, [photograph("coffee", (200, 300))]))
    package = build_package(program, tmp_path / "model.pt2")
    to_pil_image(photograph("astronaut", (333, 222))).save(picture)
    done = run(detect, package, picture)
    assert done.returncode == 0, done.stderr

    rows = torch.tensor([list(map(float, line.split())) for line in done.stdout.splitlines()])
    expected = model([load_picture(picture)])
    assert len(expected[0]["boxes"]) > 10
    assert_same_detections([{"labels": rows[:, 0].long(), "scores": rows[:, 1], "boxes": rows[:, 2:]}], expected)


@needs_qemu
def test_it_names_the_instructions_that_a_cpu_lacks(enabled, detect, tmp_path):
    image = photograph("coffee", (20, 30))
    package = build_package(inductor_detops.export(Whole().eval(), [image], cpu="x86-64-v4"), tmp_path / "model.pt2")
    to_pil_image(image).save(picture := tmp_path / "picture.ppm")
    done = run_on("Haswell", detect, package, picture)
    assert done.returncode == 1 and "AVX512F" in missing_in(done.stderr)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot open"),
        (b"\x89PNG\r\n", "is not a binary PPM picture"),
        (b"P6 2000000000 2000000000 255\nabc", "ends before its last pixel"),
        (b"P6\n# a comment\n1 1\n255\nabc", "missing.pt2"),
    ],
    ids=["no picture", "another format", "cut short", "no package"],
)
def test_it_names_a_file_that_it_cannot_read(detect, tmp_path, content, message):
    picture = tmp_path / "picture.ppm"
    if content:
        picture.write_bytes(content)
    done = run(detect, tmp_path / "missing.pt2", picture)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
