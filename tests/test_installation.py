"""The README's example, from an installed copy of the package and outside the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.compiling import ROOT, run_python

pytestmark = pytest.mark.slow


def _wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    assert {"inductor_detops/py.typed", "inductor_detops/kernels/cpu/nms.h"} <= set(zipfile.ZipFile(wheel).namelist())
    return str(wheel)


@pytest.mark.parametrize("source", [_wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_readme_example_runs(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source(tmp_path)], check=True
    )
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    checks = f"""
import inductor_detops
assert inductor_detops.__file__.startswith({str(site)!r})
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
    assert "torch.Size" in run_python(example + checks, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
