"""Runs a package or a saved program in a process where torchvision and inductor_detops cannot be imported."""

import io
import json
import re
import zipfile

import torch

from tests.compiling import run_python
from tests.detectors import assert_same_detections, photograph

_SCRIPT = """
import os, sys
sys.modules["torchvision"] = sys.modules["inductor_detops"] = None
import torch, torch._inductor

torch.set_num_threads(2)  # With one there is no OpenMP region, in which an exception would end the process.
run = {load}
outcomes = []
for args in torch.load("calls.pt"):
    with open("stderr.txt", "w+") as printed:
        stderr = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            outcomes.append(run(*args))
        except Exception as error:
            printed.seek(0)  # An older torch prints why a package failed, and raises only that it did.
            outcomes.append(str(error) + (printed.read() if torch.__version__ < "2.14" else ""))
        finally:
            os.dup2(stderr, 2)
assert not hasattr(torch.ops.torchvision, "nms") and not hasattr(torch.ops.detops, "batched_nms")
torch.save(outcomes, "outcomes.pt")
"""


def _run_alone(load, folder, calls):
    torch.save(list(calls.values()), folder / "calls.pt")
    run_python(_SCRIPT.format(load=load), cwd=folder)
    return dict(zip(calls, torch.load(folder / "outcomes.pt"), strict=True))


def run_package(path, calls):
    """``calls`` names tuples of arguments. Returns for each name the result, or the message of its error."""
    return _run_alone(f"torch._inductor.aoti_load_package({path.name!r})", path.parent, calls)


def run_saved(path, calls):
    return _run_alone(f"torch.export.load({path.name!r}).module()", path.parent, calls)


def build_package(program, path):
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return path


def sources_of(program, path, **options):
    """The package's source and its compiler's flags, with nothing compiled."""
    options |= {"aot_inductor.package_cpp_only": True, "aot_inductor.precompile_headers": False}
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
    with zipfile.ZipFile(path) as archive:
        ends = "wrapper.cpp", "compile_flags.json"
        source, flags = (next(archive.read(n).decode() for n in archive.namelist() if n.endswith(e)) for e in ends)
    flags = json.loads(flags)
    return source, " -".join(["", *flags["cflags"]]).split() + " ".join(flags["passthrough_args"]).split()


def kernels_in(package):
    """Our kernels that the package's wrapper calls. It may hand no op back to the dispatcher."""
    with zipfile.ZipFile(package) as archive:
        (wrapper,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.cpp"))
        # The ops that the wrapper calls through the dispatcher are listed beside it.
        listed = [archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.json")]
    assert bool(listed) == ("aoti_torch_proxy_executor_call_function" in wrapper)
    assert not re.findall(r"(?:torchvision|detops)::\w+", "".join(listed))
    return set(re.findall(r"(?m)^\s+cpp_detops_(\w+)_\d+\(", wrapper))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def blank(model, size):
    """A picture of the colour that ``model`` subtracts. A seeded model scores all classes alike on it."""
    return torch.tensor(model.transform.image_mean)[:, None, None].repeat(1, *size)


def as_decoded(image):
    """The same picture with the channels of each pixel side by side, as a decoder leaves them."""
    return image.permute(1, 2, 0).contiguous().permute(2, 0, 1)


@torch.no_grad()
def faded_to_one_detection(model, picture):
    background = blank(model, picture.shape[1:])

    def contrast_for(count):
        low, high = 0.0, 1.0
        for _ in range(12):
            middle = (low + high) / 2
            enough = len(model([background.lerp(picture, middle)])[0]["boxes"]) >= count
            low, high = (low, middle) if enough else (middle, high)
        return high

    return background.lerp(picture, (contrast_for(1) + contrast_for(2)) / 2)


def pictures_for(model, size, other_size=None):
    """Calls that differ from the example in all that a program may vary in."""
    pictures = {
        "many": photograph("chelsea", size),
        "none": blank(model, size),
        "decoded": as_decoded(photograph("astronaut", size)),
    }
    if other_size:
        pictures["other size"] = photograph("astronaut", other_size)
    return {name: ([picture],) for name, picture in pictures.items()}


@torch.no_grad()
def assert_as_eager(model, calls, *runs):
    for name, (images,) in calls.items():
        expected = model(images)
        count = len(expected[0]["boxes"])
        assert count in {"none": [0], "one": [1]}.get(name, range(11, 1000)), f"{name}: eager finds {count}"
        for outcomes in runs:
            assert not isinstance(outcomes[name], str), f"{name}: {outcomes[name]}"
            assert_same_detections(outcomes[name], expected)
