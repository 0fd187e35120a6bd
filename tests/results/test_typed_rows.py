"""The typed rows agree with the stored columns, and `ResultKind` selects the members of `Results`."""

from dataclasses import MISSING, fields

import pytest
from support import ROOT

import studykit
from studykit.results import extra_columns, schema
from studykit.results.kind import ResultKind
from studykit.results.record import Details
from studykit.results.row import ResultRow
from studykit.tolerances.columns import COLUMNS
from studykit.tolerances.row import ToleranceRow

STORED_STUDY = ROOT / "tests" / "stored" / "v2"
NOTEBOOK_RESULTS = ROOT / "data" / "notebook-results"


def test_required_result_fields_are_the_schema_columns():
    required_names = [field.name for field in fields(ResultRow) if field.default is MISSING]
    assert required_names == [*schema.SCHEMA.names, "row_index"]


def test_every_extra_column_is_a_result_field():
    detail_classes = [cls for cls in Details.__subclasses__() if cls.__module__ == extra_columns.__name__]
    column_names = {field.name for cls in detail_classes for field in fields(cls) if field.metadata.get("column", True)}
    assert column_names - {field.name for field in fields(ResultRow)} == set()


def test_tolerance_fields_are_the_exported_columns():
    assert [field.name for field in fields(ToleranceRow)] == [*COLUMNS, "columns"]


def test_fitted_tolerance_row_exports_every_column_except_those_of_qdq():
    row = studykit.load(STORED_STUDY).tolerances().rows[0]
    assert set(row) == {name for name in COLUMNS if not name.startswith("qdq_")}


def test_standard_column_that_was_not_read_raises():
    row = studykit.load(STORED_STUDY).columns("case")[0]
    with pytest.raises(AttributeError, match="verdict"):
        _ = row.verdict


def test_optional_column_that_the_table_lacks_is_none():
    assert studykit.load(STORED_STUDY).columns("case", "layer")[0].layer is None


@pytest.mark.parametrize(
    ("names", "expected_kind"),
    [(["history"], ResultKind.HISTORY), (["qdq"], ResultKind.QDQ), (["history", "qdq"], ResultKind.STUDY)],
)
def test_load_decodes_the_result_kind(names, expected_kind):
    assert studykit.load([NOTEBOOK_RESULTS / name for name in names]).kind is expected_kind


@pytest.mark.parametrize(
    "member_name",
    ["block_list", "study", "converted", "target_met", "categories", "markdown", "wptreport", "changes", "reproduces"],
)
def test_member_of_another_kind_raises_input_error(member_name):
    results = studykit.load(STORED_STUDY)
    with pytest.raises(studykit.InputError, match=rf"^{member_name}(\(\))? needs the results of "):
        getattr(results, member_name)()


def test_a_selection_keeps_its_kind_and_an_empty_one_is_not_clean(tmp_path):
    results = studykit.wpt(ROOT / "data" / "webnn-example")
    failing = results.select(passed=False, verdict="rounding")
    assert len(failing)
    assert not failing.clean
    assert failing.categories()
    assert not results.select(case="none").clean
    failing.save(tmp_path)
    assert not studykit.load(tmp_path).clean
    assert studykit.load(tmp_path).categories() == failing.categories()
