"""Every failure in a report is read, or the report is refused."""

import json

import pytest
from fuzzing import allow_short_input_errors, generate_json_documents, generate_token_strings
from hypothesis import example, given
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, needs_shared

import studykit
from studykit import InputError
from studykit.webnn.report import parse_report, read_report

ULP_MESSAGE = "assert_less_than_equal: actual 1.5 should be close enough to expected 2 by ULP distance: expected a number less than or equal to 6n but got 12n"
ROWS = [("abs float32 1D tensor", ULP_MESSAGE), ("quantized relu", "Failed to create session")]
URL = "https://wpt.example/webnn/conformance_tests/abs.https.any.html?device=gpu&tc=abs"
KNOWN_TABLE = "| Subtest | Error |\n|---|---|\n| [required] add int8 | Context is lost |\n\n"
KNOWN_ROW = ("add int8", "Context is lost")


def parse_failures(text):
    """Return the (name, message) of each failure in the report `text`."""
    return [(failure.name, failure.message) for failure in parse_report(text, "r.md")]


def format_pipe_table(header, rows):
    """Return `header` and `rows` as a standard Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_borderless_table(header, rows):
    """Return `header` and `rows` as a Markdown table without outer pipes."""
    return "".join("|".join(line) + "\n" for line in [header, ["--"] * len(header), *rows])


def format_tab_table(header, rows):
    """Return `header` and `rows` as tab-separated lines."""
    return "".join("\t".join(line) + "\n" for line in [header, *rows])


def format_cell_per_line_table(header, rows):
    """Return `header` and `rows` with each cell on its own line."""
    return "| " + "".join(f"{cell} |\n" for line in [header, *rows] for cell in line)


@given(
    st.sampled_from([format_pipe_table, format_borderless_table, format_tab_table, format_cell_per_line_table]),
    st.sampled_from(
        [("Test", "Error message", "Test URL", "Status", "#"), ("Fall", "Was geschah", "Ort", "Stand", "Nr")]
    ),
    st.permutations(range(5)),
    st.sets(st.sampled_from([2, 3, 4])),
    st.sampled_from(["", "\n", "\r\n"]),
)
@example(format_cell_per_line_table, ("Test", "Error message", "Test URL", "Status", "#"), [0, 1, 2, 3, 4], {2, 4}, "")
@example(format_cell_per_line_table, ("Test", "Error message", "Test URL", "Status", "#"), [0, 1, 4, 2, 3], {2, 4}, "")
def test_columns_are_detected_by_their_contents(layout, labels, order, optional_columns, blank):
    column_indices = [index for index in order if index < 2 or index in optional_columns]
    rows = [[(*row, URL, "FAIL", "1")[index] for index in column_indices] for row in ROWS]
    table = layout([labels[index] for index in column_indices], rows).replace("\n", "\n" + blank)
    assert parse_failures(f"{KNOWN_TABLE}More:\n{table}") == [KNOWN_ROW, *ROWS]


def test_adjacent_tables_and_tables_without_a_header_are_parsed():
    assert parse_failures(KNOWN_TABLE + format_pipe_table(["What", "Why"], ROWS)) == [KNOWN_ROW, *ROWS]
    assert parse_failures(KNOWN_TABLE + "More:\n" + format_tab_table(ROWS[0], ROWS[1:])) == [KNOWN_ROW, *ROWS]
    assert parse_failures(format_pipe_table(ROWS[0], ROWS[1:])) == ROWS
    table = format_pipe_table(["Fall", "Grund"], [["[optional] odd one", "ging nicht"]])
    assert parse_failures(table) == [("odd one", "ging nicht")]


def test_links_give_the_suite_and_add_no_failure():
    links = format_pipe_table(
        ["Test", "Test URL"], [[ROWS[0][0], f"[url-1]({URL})"], ["abs of nothing", f"[url-2]({URL})"]]
    )
    failures = parse_report(format_pipe_table(["Test", "Error message"], ROWS) + "\nTo reproduce\n" + links, "r")
    assert [(failure.suite, failure.name, failure.category) for failure in failures] == [
        ("abs", ROWS[0][0], "precision"),
        ("", ROWS[1][0], "session creation"),
        ("abs", "abs of nothing", "not stated"),
    ]


def test_passing_rows_are_no_failures():
    rows = [["abs float32 1D", "PASS", ""], ["abs float16 1D", "TIMEOUT", ""], ["abs int8 1D", "FAIL", "a | b"]]
    assert parse_failures(format_pipe_table(["Name", "Result", "Message"], rows)) == [
        ("abs float16 1D", "TIMEOUT: "),
        ("abs int8 1D", "a | b"),
    ]


@pytest.mark.parametrize("layout", [format_pipe_table, format_tab_table, format_cell_per_line_table])
@pytest.mark.parametrize(
    "header, rows",
    [
        (["Category", "Issue", "Affected"], [["Session Creation", "Failed to create session", "relu, prelu (int64)"]]),
        (["Error", "Count"], [["Failed to create session", "21"], ["Context is lost", "3"]]),
        (["provider", "category", "required"], [["cpu", "data type support", "4"]]),
        (["Suite", "Passed", "Failed"], [["abs", "10", "2"]]),
        (["Device", "Driver"], [["Some GPU", "31.0 beta"], ["Precision", "float16"]]),
    ],
)
def test_other_tables_hold_no_failures(layout, header, rows):
    assert parse_failures(layout(header, rows) + "Details\n" + KNOWN_TABLE) == [KNOWN_ROW]


def test_studykits_table_of_flagged_passes_is_not_parsed_as_failures():
    flagged = format_pipe_table(
        ["suite", "case", "verdict", "cause"], [["erf", "erf float32 1D", "inaccurate", "Off by 9 ULP."]]
    )
    assert parse_failures(f"{KNOWN_TABLE}## Passes WPT, but is flagged\n\n{flagged}") == [KNOWN_ROW]


@pytest.mark.parametrize(
    "appended_text, expected_text",
    [
        (f"More:\n| Why |\n|---|\n| {ULP_MESSAGE} |\n", "line 6: .*no column of subtests"),
        ("More:\n| Subtest |\nError |\n[required] abs |\n", "line 8: .*lacks a cell"),
        ("More:\n| Subtest | Error |\n[required] abs |\n[required] neg |\n", "line 7: .*lacks a cell"),
        (f"<table><tr><td>abs</td><td>{ULP_MESSAGE}</td></tr></table>", "line 5: .*not in a Markdown table"),
        ("[required] abs float32    Context is lost", "line 5: .*not in a Markdown table"),
        ("2. relu (3 failing / 9 total)\n(a screenshot)", "line 5: relu is said to have failures"),
    ],
)
def test_unclear_failures_are_rejected_by_line(appended_text, expected_text):
    with pytest.raises(InputError, match=expected_text):
        parse_failures(KNOWN_TABLE + appended_text)


def test_quotes_colour_codes_and_fences_from_copying_are_removed():
    assert parse_failures(format_tab_table(["Test", "Error"], [[f'"{cell}"' for cell in row] for row in ROWS])) == ROWS
    assert parse_failures(format_tab_table(["Test", "Error"], [["abs int8", ""], *ROWS])) == [("abs int8", ""), *ROWS]
    coloured_table = KNOWN_TABLE.replace("| [req", "\x1b[32m| [req").replace("add int8", "add\xa0int8\x1b[0m")
    assert parse_failures(coloured_table) == [KNOWN_ROW]
    report = make_wptreport(("OK", ["FAIL"])).replace('"a"', '"[optional]\xa0a\xa0b"')
    assert parse_failures(f"```json\n{report}\n```\n") == [("a b", "")]


def test_a_heading_with_a_failure_count_marks_a_failure_table():
    table = format_cell_per_line_table(["Fall", "Grund"], [["Odd one", "ging nicht"]])
    assert parse_failures("1. odd (1 failing / 2 total)\n" + table) == [("Odd one", "ging nicht")]


def make_wptreport(*suites):
    """Return wptreport JSON for `suites`, each a pair (suite status, subtest statuses)."""
    results = [
        {
            "test": "/webnn/abs.https.any.html",
            "status": status,
            "subtests": [{"name": "a", "status": subtest_status} for subtest_status in subtests],
        }
        for status, subtests in suites
    ]
    return json.dumps({"results": results})


@pytest.mark.parametrize("status", ["CRASH", "TIMEOUT", "ERROR", "EXTERNAL-TIMEOUT", "PRECONDITION_FAILED"])
def test_a_suite_with_an_error_status_fails_though_its_subtests_pass(tmp_path, status):
    (tmp_path / "r.json").write_text(make_wptreport((status, ["PASS"])))
    assert parse_failures(make_wptreport((status, ["PASS"]))) == [("(the whole suite)", f"{status}: ")]
    assert not studykit.triage(tmp_path / "r.json").clean


@pytest.mark.parametrize("suites", [[], [("OK", [])], [("SKIP", []), ("SKIP", [])]])
def test_a_report_in_which_nothing_ran_is_rejected(suites):
    with pytest.raises(InputError, match="no test ran"):
        parse_failures(make_wptreport(*suites))
    assert parse_failures(make_wptreport(*suites, ("OK", ["PASS"]))) == []


@given(
    st.lists(
        st.sampled_from(["|", "\n", "\n", "\t", "---", "Test", "Error", "PASS", "3", URL, ULP_MESSAGE, "abs int8"])
    )
)
def test_any_paste_keeps_the_failures_above_it_or_names_a_line(parts):
    try:
        assert parse_failures(KNOWN_TABLE + "More:\n" + "".join(parts))[0] == KNOWN_ROW
    except InputError as error:
        assert ", line " in str(error)


@needs_shared
def test_shared_reports_are_parsed():
    failures = read_report(SHARED_DIRECTORY / "reports" / "other-header.md")
    assert [(failure.name, failure.distance, failure.tolerance) for failure in failures] == [
        ("batchNormalization float32 2D constant tensors default options", 12, 6),
        ("batchNormalization options.axis=0 + gelu", 38, 24),
    ]
    text = (SHARED_DIRECTORY / "reports" / "directml-webnn-failures.md").read_text(encoding="utf-8")
    assert len(parse_failures(text)) == 54
    assert parse_failures(text.replace("| Subtest |\nError |", "| Fall |\nGrund |")) == parse_failures(text)


@given(
    generate_token_strings(
        "| Subtest |",
        "Error |",
        "\n",
        "|",
        "---",
        "1. add (1 failing / 2 total)",
        "ULP distance ",
        "12",
        ",",
        "e",
        "(expected ≤",
        "[required] ",
    )
)
def test_invalid_markdown_reports_raise_only_input_errors(text):
    with allow_short_input_errors():
        assert all(failure.category for failure in parse_report(text, "report"))


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["test", "subtests", "status"]),
            generate_json_documents("name", "status", "message", "FAIL", "but got 1 ULP"),
        )
    )
)
def test_invalid_json_reports_raise_only_input_errors(results):
    with allow_short_input_errors():
        assert all(failure.category for failure in parse_report(json.dumps({"results": results}), "report"))
