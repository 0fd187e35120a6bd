"""Tolerance tables in JSON and CSV, including files that a spreadsheet has saved."""

import csv
import io
import json
import re

import jsonschema
import pytest
from fuzzing import allow_short_input_errors, generate_token_strings
from hypothesis import given
from support import ROOT

import studykit
from studykit import InputError, Tolerances


@given(generate_token_strings("Exp", ",", ";", '"', "\n", "1e-3", "1,5", "nan", "%", "float32", "'"))
def test_invalid_tolerance_tables_raise_only_input_errors(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text("op,dtype,provider,domain,ulp,atol,rtol\n" + text, encoding="utf-8")
    with allow_short_input_errors():
        assert all(row["atol"] >= 0 for row in Tolerances.load(path).rows)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_stored_tables_open(version):
    stored = ROOT / "tests" / "stored" / version
    tables = [studykit.Tolerances.load(stored / name) for name in ("tolerances.json", "tolerances.csv")]
    assert tables[0].rows == tables[1].rows
    assert 0 < tables[0].row("MatMul", "float32", domain="uniform(-1, 1)", length=64)["atol"] < 1e-4


def test_json_follows_the_published_schema(small_results):
    schema = json.loads((ROOT / "docs" / "tolerances.schema.json").read_text())
    assert schema == json.loads(small_results.tolerances().render("schema")[0])
    jsonschema.validate(json.loads(small_results.tolerances().render("json")[0]), schema)


def reformat_csv(text, separator=",", format_cell=str, format_header=str):
    """Rewrite the CSV `text` with `separator`, applying `format_header` and `format_cell` to its cells."""
    rows, out = list(csv.reader(io.StringIO(text))), io.StringIO()
    csv.writer(out, delimiter=separator).writerows(
        [map(format_header, rows[0]), *(map(format_cell, row) for row in rows[1:])]
    )
    return out.getvalue()


def format_decimal_comma(cell):
    """Return a numeric `cell` with a decimal comma and an upper-case exponent; other cells unchanged."""
    return cell.replace(".", ",").upper() if re.fullmatch(r"[\d.e+-]+", cell) else cell


@pytest.mark.parametrize(
    "resave_text",
    [
        str,
        lambda text: "\ufeff" + reformat_csv(text),
        lambda text: reformat_csv(text, ";", format_decimal_comma),
        lambda text: "Tolerances, January\n\n" + reformat_csv(text, "\t", format_header=str.upper) + "\n\t\t\n",
        lambda text: (
            "sep=;\n" + reformat_csv(text, ";", lambda cell: cell.upper() if cell in ("True", "False") else cell)
        ),
    ],
)
def test_a_table_round_trips_through_a_spreadsheet(small_results, resave_text, tmp_path):
    table = small_results.tolerances().select(op="Exp")
    (tmp_path / "t.csv").write_text(resave_text(table.render("csv")[0]), encoding="utf-8", newline="")
    table.export(tmp_path / "t.json")
    assert Tolerances.load(tmp_path / "t.csv").rows == Tolerances.load(tmp_path / "t.json").rows


@pytest.mark.parametrize(
    "cell, expected_text",
    [('"1,500"', "decimal or a thousand"), ("", "atol is empty"), ("-1", "not negative"), ("1,5", "more cells")],
)
def test_an_ambiguous_tolerance_is_rejected(cell, expected_text, tmp_path):
    (tmp_path / "t.csv").write_text(f"op,dtype,provider,domain,atol,rtol\nExp,float32,any,all,{cell},1e-6\n")
    with pytest.raises(InputError, match=f"line 2.*{expected_text}"):
        Tolerances.load(tmp_path / "t.csv")
