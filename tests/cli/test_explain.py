import json
from pathlib import Path

import pytest
from PIL import Image

import inductor_detops

MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, batch):
        scores = self.conv(batch).sigmoid()
        print("[red]<script>", len(scores))
        return scores / scores.max().item()


net, size = Net(), 3


def with_inputs():
    return lambda x, y: x + y, (torch.ones(2), 3)


def on_a_list(images):
    return torch.stack(images) * 2


def raises(images):
    raise KeyError("head")


def cannot_build():
    raise OSError("no config\\nat all")


def builds_nothing():
    pass
"""


@pytest.fixture(autouse=True)
def model_file(offline):
    Path("model.py").write_text(MODEL)


@pytest.fixture
def explain(detops):
    return lambda model, *options: detops("explain", model, "--no-measure", *options)


@pytest.mark.parametrize(
    ("model", "breaks"),
    [
        ("model.py:Net", 1),
        ("model.py:net", 1),
        ("a_package.net:Net", 1),
        ("model.py:with_inputs", 0),
        ("model.py:on_a_list", 0),
    ],
)
def test_each_way_to_name_a_model(explain, model, breaks):
    Path("a_package").mkdir()
    Path("a_package/net.py").write_text(MODEL)
    done = explain(model, "--json")
    report = json.loads(done.out)  # the model's printing is not in it
    assert (done.status, report["error"], len(report["breaks"]), report["graphs"]) == (0, None, breaks, breaks + 1)
    assert not inductor_detops.is_enabled()


def test_compare_writes_every_form(explain):
    done = explain("model.py:Net", "--compare", "--json", "r/report.json", "--html", "r/report.html")
    assert 'print("[red]<script>", len(scores))' in done.out
    assert ["breaks", "2", "1"] in [line.split() for line in done.out.splitlines()]
    report = json.loads(Path("r/report.json").read_text())
    assert (report["enabled"], report["stock"]["enabled"], report["stock"]["graphs"]) == (True, False, 3)
    assert Path("r/report.html").read_text().count("<article>") == 2


def test_several_pictures_and_sizes_show_recompilations(explain):
    Image.new("L", (12, 8)).save("a.png")
    Image.new("RGB", (12, 20)).save("b.png")
    assert (
        "dimension 1 of images[0] was 8, now 20" in explain("model.py:on_a_list", "--image=a.png", "--image=b.png").out
    )
    assert "dimension 2 of images[0] was 8, now 9" in explain("model.py:on_a_list", "--size=8", "--size=8x9").out


@pytest.mark.parametrize("options", [["--max-breaks", 0], pytest.param(["--train"], marks=pytest.mark.slow)])
def test_a_torchvision_detector_by_name(explain, options):
    done = explain("maskrcnn_resnet50_fpn", "--size", "96x128", "--json", *options)
    report = json.loads(done.out)
    assert (done.status, report["name"], report["error"]) == (0, "MaskRCNN", None)
    assert report["graphs"] >= 1


def test_max_breaks(explain):
    assert explain("model.py:Net", "--max-breaks", 1).status == 0
    done = explain("model.py:Net", "--max-breaks", 1, "--stock")
    assert done.status == 1 and "2 breaks, but --max-breaks allows 1" in done.err


def test_a_baseline_allows_moved_breaks_and_stops_new_ones(explain):
    assert explain("model.py:Net", "--json", "baseline.json").status == 0
    Path("model.py").write_text("import math\n\n\n" + MODEL)
    assert explain("model.py:Net", "--baseline", "baseline.json").status == 0
    # As many breaks as before, but not the same one.
    Path("model.py").write_text(MODEL.replace('print("[red]<script>", len(scores))', "torch._dynamo.graph_break()"))
    done = explain("model.py:Net", "--baseline", "baseline.json")
    assert done.status == 1 and "new break at model.py:12 in forward: torch._dynamo.graph_break()" in done.err


def test_a_model_that_raises_fails_with_its_own_error(explain):
    done = explain("model.py:raises", "--max-breaks", 5)
    assert done.status == 1
    assert "model.py:28 in raises" in done.out and "KeyError: 'head'" in done.out and "Traceback" not in done.err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("maskrcnn", "unknown model 'maskrcnn'"),
        ("model.py", "name the callable in model.py too"),
        ("model.py:", "MODEL must be"),
        ("gone.py:Net", "cannot import gone.py: no such file"),
        ("no_such_module:Net", "No module named 'no_such_module'"),
        ("model.py:Other", "model.py defines no 'Other'"),
        ("model.py:size", "is of type int"),
        ("model.py:cannot_build", "OSError: no config at all (model.py:32)"),
        ("model.py:builds_nothing", "returned NoneType"),
        ("torch.nn:Linear", "needs arguments"),
        ("broken.py:Net", "SyntaxError"),
        ("exits.py:Net", "SystemExit"),
        ("model.py:with_inputs --size 8", "returns its own arguments"),
        ("model.py:Net --image model.py", "cannot read model.py"),
        ("model.py:Net --baseline gone.json", "gone.json as a baseline: No such file"),
        ("model.py:Net --baseline model.py", "not JSON"),
        ("model.py:Net --html model.py", "already reads or writes"),
        ("model.py:Net --json model.py/r.json", "is not a folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(refused, argv, cause):
    Path("broken.py").write_text("def f(:")
    Path("exits.py").write_text("raise SystemExit(0)")
    assert cause in refused("explain", *argv.split())
    assert Path("model.py").read_text() == MODEL
