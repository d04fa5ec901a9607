"""report.html."""

from dataclasses import replace
from html.parser import HTMLParser

from toy import Letters

from minigrpo import train
from minigrpo.backend.setup import Setup
from minigrpo.evidence import report

MARKUP = "</pre><script>alert(1)</script><img src=x>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_markup_in_a_completion_appears_as_text_and_nothing_is_fetched(config, monkeypatch):
    class Quoting(Letters):
        def score(self, examples, completions):
            return [replace(score, reason=f"reason {MARKUP}") for score in super().score(examples, completions)]

    monkeypatch.setattr(Setup, "decode", lambda self, ids: f"completion {MARKUP}")
    page = Page(train(config(steps=2, eval_examples=4), Quoting(config())) / "report.html")
    assert f"completion {MARKUP}" in page.text and f"reason {MARKUP}" in page.text and "script" not in page.tags
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"]
    assert page.text.index("test: accuracy") < page.text.index("Before and after") < page.text.index("Whole groups")


def test_two_runs_stand_side_by_side_and_the_tables_need_no_matplotlib(commands, config, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    a, b = (train(config(steps=1, eval_examples=4, out=tmp_path / name)) for name in "ab")
    result, page = commands.eval(a, b, "--out", tmp_path), Page(tmp_path / "comparison.html")
    assert all(str(run) in text and "needs seeds" in text for run in (a, b) for text in (result.out, page.text))
    assert "table" in page.tags and "img" not in page.tags
