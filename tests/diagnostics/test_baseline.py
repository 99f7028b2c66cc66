import dataclasses
import json

import pytest

from inductor_detops.diagnostics import explain_inputs
from inductor_detops.diagnostics.baseline import BaselineError, new_breaks, read_baseline
from tests.diagnostics import corpus
from tests.diagnostics.test_report import SAMPLE


@pytest.fixture(scope="module")
def entry():
    (found,) = explain_inputs(corpus.early_return, [corpus.inputs()], measure=False).breaks
    return found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_report_of_schema_1_is_a_baseline(entry, tmp_path, encoding):
    (tmp_path / "b.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert new_breaks([entry], read_baseline(tmp_path / "b.json")) == []


@pytest.mark.parametrize(
    "change",
    [{"line": 400}, {"file": r"C:\checkout\corpus.py"}, {"source": "keep=nms( boxes,scores,0.5 ) # noqa"}],
)
def test_a_break_that_only_moved_is_not_new(entry, change):
    assert new_breaks([dataclasses.replace(entry, **change)], read_baseline(SAMPLE)) == []


@pytest.mark.parametrize("change", [{"function": "other"}, {"file": "other.py"}, {"source": "n = x.item()"}])
def test_another_break_is_new(entry, change):
    other = dataclasses.replace(entry, **change)
    assert new_breaks([other], read_baseline(SAMPLE)) == [other]


def test_a_second_copy_of_a_known_line_is_new(entry):
    again = dataclasses.replace(entry, line=entry.line + 5)
    assert new_breaks([again, entry], read_baseline(SAMPLE)) == [again]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\xd8\xff\xe0", "not JSON"),
        (SAMPLE.read_bytes()[:200], "not JSON"),
        ([], "not a report"),
        ({"schema": 1, "breaks": 3}, "not a report"),
        ({"schema": 2, "breaks": []}, "its schema is 2"),
        ({"schema": 1, "breaks": [None]}, r"breaks\[0\] has no text under 'file'"),
        ({"schema": 1, "breaks": [], "error": {"type": "ValueError"}}, "a run that failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_baseline_names_its_cause(tmp_path, content, cause):
    (tmp_path / "b.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(BaselineError, match=f"b.json as a baseline: .*{cause}"):
        read_baseline(tmp_path / "b.json")
