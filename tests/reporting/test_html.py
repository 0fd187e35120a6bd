"""Escaping and section order in HTML output."""

import html.parser

import pytest
from matplotlib import pyplot as plt
from support import draw_normal, list_plot_texts, make_single_node_case, run_cli, save_case_directory

import studykit
from studykit import plots

MARKUP_NAMES = ["<script>alert(1)<script>", "$x_1$ $^$"]


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    plt.close("all")


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags += [tag, *(key for key, _ in attrs)]

    def handle_data(self, data):
        self.text += data


def test_markup_in_a_case_name_is_escaped(tmp_path):
    for name in MARKUP_NAMES:
        save_case_directory(tmp_path / "cases" / name, make_single_node_case("Exp", draw_normal(9)), draw_normal(9))
    results = studykit.check(tmp_path / "cases", provider="recorded:device=<img src=x>")
    for name in MARKUP_NAMES:
        selection = results.select(case=name)
        selection.save(tmp_path / "out" / name)
        assert run_cli("report", tmp_path / "out" / name, "--out", tmp_path / "r.html").returncode == 0
        for source in (
            (tmp_path / "r.html").read_text(encoding="utf-8"),
            selection._repr_html_(),
            selection.verdict()._repr_html_(),
        ):
            page = ParsedPage(source)
            assert name in page.text
            assert not {"img", "src", "link"} & set(page.tags)
            assert page.tags.count("script") == source.startswith("<!doctype")  # the report's own
        assert any(name.replace("$", r"\$") in text for text in list_plot_texts(plots.error_map(selection)))


def test_the_report_puts_findings_first(small_results, tmp_path):
    page = ParsedPage(studykit.report(small_results, tmp_path / "r.html").read_text(encoding="utf-8"))
    finding_offset = page.text.index("Sigmoid in float16, float32 on cpu")
    assert page.text.index("onnx 1.") < finding_offset < page.text.index("derived bound")
    assert page.tags.count("svg") == sum(not row["no_limit"] for row in small_results.tolerances().rows)
