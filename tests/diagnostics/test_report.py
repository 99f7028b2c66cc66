import dataclasses
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from inductor_detops import explain
from inductor_detops.diagnostics import explain_inputs
from inductor_detops.diagnostics.findings import Span
from tests.diagnostics import corpus

SAMPLE = Path(__file__).with_name("report_schema_1.json")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(without_inductor):
    return explain(corpus.prints, *corpus.inputs())


def test_the_text_form(monkeypatch):
    monkeypatch.chdir(Path(corpus.__file__).parent)
    text = str(explain_inputs(corpus.early_return, [corpus.inputs()], measure=False))
    assert_expected_inline(
        text,
        """\
early_return: 2 graphs, 1 break (stock PyTorch)
enable() would remove 1 of 1 break, uncover 1 other, and give 2 graphs.

Breaks
  1. corpus.py:19 in early_return  (splits 2 functions)
     | keep = nms(boxes, scores, 0.5)  # breaks: stock
     The size of the result of torchvision.nms depends on data. enable() removes it.

Breaks that enable() would uncover
  2. corpus.py:20 in early_return
     | if len(keep) == 0:  # breaks: enabled, empty check
     Python branches on a size or number that depends on data.
     Fix: Most ops accept empty tensors, so let the compiled code take the general path. Check that it gives what
          you want when nothing is found. inductor_detops.compile needs no edit here: it guesses the usual side.
     In place of line 20:
     + if not torch.compiler.is_compiling() and len(keep) == 0:  # breaks: enabled, empty check""",
    )


def test_source_stays_text_in_the_terminal(report):
    assert "<script>alert(1)</script> [red]é[/red]" in str(report)
    entry = dataclasses.replace(report.breaks[0], source="x = '\x1b[2J'")
    assert r"x = '\x1b[2J'" in str(dataclasses.replace(report, breaks=[entry]))


@pytest.mark.parametrize("form", ["to_html", "_repr_html_"])
def test_source_stays_text_in_html_that_fetches_nothing(report, form):
    page = Page(getattr(report, form)())
    assert "<script>alert(1)</script> [red]é[/red]" in page.text
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert "url(" not in page.text and "@import" not in page.text
    assert ("html" in dict(page.tags)) == (form == "to_html")


def test_the_page_shows_the_surrounding_source_and_a_time_line(report):
    page = Page(report.to_html())
    assert "def prints(boxes, scores, labels):" in page.text and "return boxes * 2" in page.text
    spans = [attributes for _, attributes in page.tags if "flex-grow" in attributes.get("style", "")]
    assert [span["class"] for span in spans if span["class"] == "graph"] == ["graph"] * 2
    targets = {span["href"] for span in spans if span["class"] == "gap"}
    assert targets == {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes} != set()


def test_the_time_line_joins_pieces_too_thin_to_see(report):
    timeline = (Span(0.5, 1, None), *[Span(0.0005, 2, None), Span(0.0005, None, report.breaks[0])] * 500)
    timing = dataclasses.replace(report.timing, compiled_seconds=1.0, timeline=timeline)
    page = Page(dataclasses.replace(report, timing=timing).to_html())
    titles = [attributes["title"] for _, attributes in page.tags if "title" in attributes]
    assert titles == ["graph 1: 500 ms", "1000 short pieces: 500 ms"]


def test_a_function_without_source_is_still_reported():
    namespace = {}
    exec("def f(x):\n    print(x + 1)\n    return x * 2", namespace)
    report = explain_inputs(namespace["f"], [(torch.ones(2),)], measure=False)
    assert [(entry.file, entry.line, entry.source) for entry in report.breaks] == [("<string>", 2, "")]
    assert "<string>:2" in str(report) and "<string>:2" in Page(report.to_html()).text


def _keys(value, path=""):
    """Each key of a JSON document with its type, as ``.breaks[].line: int``."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in _keys(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in _keys(item, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def sample_report():
    boxes, scores, labels = corpus.inputs()
    return explain_inputs(corpus.early_return, [(boxes, scores, labels), (boxes[:8], scores[:8], labels)], export=True)


def test_json_keeps_every_key_of_schema_1(without_inductor):
    stored, today = json.loads(SAMPLE.read_text()), json.loads(sample_report().to_json())
    assert _keys(stored) <= _keys(today)
    assert (today["schema"], today["graphs"]) == (1, stored["graphs"])
    assert {"file", "line", "reason", "fix"} <= today["breaks"][0].keys()


def test_it_needs_no_extra():
    program = (
        "import sys; sys.modules['rich'] = None\n"
        "import torch, inductor_detops\n"
        "report = inductor_detops.explain(lambda: print('hello'))\n"
        "assert report.to_html() and report.to_json()\n"
        "print(report)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "<lambda>: 0 graphs" in done.stdout
