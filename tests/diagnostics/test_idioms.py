"""The recognisers on source alone: what they must not offer, and that no code makes them fail."""

import ast
import inspect
import textwrap

import pytest
from torchvision.models.detection import fcos
from torchvision.ops import boxes

from inductor_detops.diagnostics.idioms import recognise
from inductor_detops.diagnostics.recording import Frame

BRANCH = "Data-dependent branching", "attempted to jump with TensorVariable()"
GUARD = "Data-dependent guard", ""


@pytest.fixture
def fix(tmp_path):
    """The fix for a break on the line of ``body`` that ends in ``#!``."""

    def run(body, kind, header="import torch\nimport numpy as np"):
        source = f"{header}\ndef f(x, keep):\n{textwrap.indent(body, '    ')}\n"
        (tmp_path / "f.py").write_text(source, encoding="utf-8")
        line = next(number for number, text in enumerate(source.split("\n"), start=1) if text.endswith("#!"))
        return recognise(Frame(str(tmp_path / "f.py"), line, "f"), *kind)

    return run


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("if len(keep) > 5:  #!\n    x = x[:5]", GUARD),
        ("if x.isnan().any():  #!\n    raise ValueError", BRANCH),
        ("if x.sum() > 0:  #!\n    return None\nreturn x", BRANCH),
        ("n = x.sum().item()  #!\nreturn torch.zeros(n + 1)", GUARD),
        ("return x.split(keep.tolist())  #!", GUARD),
        ("out = []\nfor row in x[keep]:  #!\n    out.append(row * 2)\nreturn out", GUARD),
        ("out = []\nfor row in x:  #!\n    out.append(row + out[-1])\nreturn torch.stack(out)", GUARD),
        ("t = 0\nfor row in x:  #!\n    t += row\nreturn t, row", GUARD),
        ("out = []\nfor c in keep.unique():  #!\n    out.append(x[nms(x[keep == c], x[keep == c], c)])", GUARD),
        ("a = x.numpy()\nreturn cv2.resize(a, (2, 2))  #!", GUARD),
        ("return np.lexsort(x.numpy())  #!", GUARD),
    ],
)
def test_no_rewrite_where_it_would_change_the_result(fix, body, kind):
    found = fix(body, kind)
    assert found is None or found.rewrite is None


def test_an_empty_check_warns_of_what_fails_without_it(fix):
    assert "max() below has no answer" in fix("if not len(keep):  #!\n    return x\nreturn x[keep].max()", GUARD).advice


def test_a_rewrite_imports_what_the_file_lacks_and_keeps_the_rest_of_the_line(fix):
    found = fix("y = 'é', x if keep.numel() else -x  #!", GUARD, header="from torch import nn")
    assert found.rewrite.text == (
        "    import torch\n    y = 'é', x if torch.compiler.is_compiling() or keep.numel() else -x  #!"
    )


@pytest.mark.parametrize("module", [boxes, fcos], ids=lambda module: module.__name__)
def test_real_code_never_fails_and_every_rewrite_parses(module):
    lines = inspect.getsource(module).split("\n")
    rewrites = 0
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.If | ast.For | ast.While):
            found = recognise(Frame(module.__file__, node.lineno, ""), *BRANCH)
            if found and (rewrite := found.rewrite):
                ast.parse("\n".join([*lines[: rewrite.first_line - 1], rewrite.text, *lines[rewrite.last_line :]]))
                rewrites += 1
    assert rewrites
