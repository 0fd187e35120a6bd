"""Study definitions: parsing, validation, case generation and the files that a run writes."""

import pytest
from fuzzing import allow_short_input_errors, generate_json_documents
from hypothesis import given
from hypothesis import strategies as st
from support import run_cli, run_cli_json

import studykit
from studykit import InputError, Study
from studykit.generators.study_cases import StudyCaseGenerator

STUDY_TEXT = """\
ops = ["MatMul", "Tanh"]
dtypes = ["float32", "float16"]
providers = ["cpu"]
seed = 0

[op.MatMul]
shapes = [[[32, 256], [256, 32]]]
domains = ["uniform(-1, 1)"]
"""


def test_run_writes_results_a_table_and_a_report(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY_TEXT)
    process = run_cli("run", "study.toml", cwd=tmp_path)
    assert process.returncode == 0
    assert "MatMul" in process.stdout
    assert {"tolerances.csv", "report.html"} <= {path.name for path in (tmp_path / "results").iterdir()}
    rows = run_cli_json("run", "study.toml", "--ops", "MatMul", cwd=tmp_path, expected_status=0)
    assert {row["op"] for row in rows} == {"MatMul"}
    assert {row["verdict"] for row in rows} == {"rounding"}
    expected_columns = {"case", "op", "dtype", "provider", "verdict", "max_ulp", "cause", "release", "device", "cpu"}
    assert expected_columns <= rows[0].keys()
    assert run_cli("run", "--ops", "Sigmoid", "--providers", "cpu", "--strict", cwd=tmp_path).returncode == 1


def test_a_study_file_may_have_a_bom_crlf_and_any_letter_case(tmp_path):
    variant = (
        STUDY_TEXT.replace("MatMul", "matmul")
        .replace("float32", "Float32")
        .replace("seed", "Seed")
        .replace("(-1, 1)", " ( -1.0,1 )")
    )
    (tmp_path / "canonical.toml").write_text(STUDY_TEXT)
    (tmp_path / "variant.toml").write_bytes(
        b"\xef\xbb\xbf" + ("# A title\n\n" + variant).replace("\n", "\r\n").encode()
    )
    assert Study.read(tmp_path / "variant.toml") == Study.read(tmp_path / "canonical.toml")


@pytest.mark.parametrize(
    "old, new, expected_text",
    [
        ('"Tanh"', '"Tahn"', "unknown op 'Tahn'; did you mean 'Tanh'"),
        ("dtypes", "dtpyes", "did you mean 'dtypes'"),
        ("float16", "flaot16", "did you mean 'float16'"),
        ('"cpu"', '"webpgu"', "did you mean 'webgpu'"),
        ('"cpu"', '"cpu:precison=float16"', "did you mean 'precision'"),
        ("shapes", "shape", "did you mean 'shapes'"),
        ("uniform", "unifrom", "did you mean 'uniform'"),
        ("(-1, 1)", "(1, -1)", "low above its high"),
        ("[256, 32]", "[255, 32]", "is not valid"),
        ("[[32, 256], [256, 32]]", "[[32, 256]]", "takes the inputs A, B"),
        ("[[32, 256], [256, 32]]", "[[100000, 100000], [100000, 1]]", "over the limit"),
        ("[[32, 256], [256, 32]]", "[[100000, 1], [1, 100000]]", "over the limit"),
        ("seed = 0", "draws = 1000000000", "cases, over the limit"),
        ("seed = 0", "seed = 0.5", "seed"),
        (STUDY_TEXT, "\n", "the file is empty"),
        ("seed = 0", "seed =", "line 4"),
        ('["MatMul", "Tanh"]', '["Tanh"]', "MatMul is not in ops"),
        ("domains", "attributes = [{axsi = 1}]\ndomains", "attribute"),
    ],
)
def test_invalid_study_files_raise_a_short_error(old, new, expected_text, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY_TEXT.replace(old, new))
    with pytest.raises(InputError, match=expected_text) as caught:
        studykit.run(tmp_path / "study.toml", tmp_path / "out")
    assert len(str(caught.value)) < 400
    assert not (tmp_path / "out").exists()


def test_inputs_depend_only_on_the_case_and_the_seed():
    def collect_digests(**study_keys):
        """Return the digest by name of each float16 Add case of the study with `study_keys`."""
        return {
            case.name: case.digest
            for case in StudyCaseGenerator(Study(**study_keys))
            if case.op == "Add" and "float16" in case.name
        }

    assert collect_digests(ops="Add", dtypes="float16") == collect_digests(ops="Exp,Add", providers="reference")
    assert not set(collect_digests(ops="Add").values()) & set(collect_digests(ops="Add", seed=1).values())


@given(
    st.dictionaries(
        st.sampled_from(["ops", "dtypes", "providers", "seed", "draws", "op", "x"]),
        generate_json_documents("Exp", "shapes", "cpu", "all", "float16"),
    )
)
def test_invalid_study_keys_raise_only_input_errors(keys):
    with allow_short_input_errors():
        assert Study(**keys).ops


@given(
    st.sampled_from(
        ["Conv", "Softmax", "ReduceSum", "MaxPool", "Resize", "Clip", "BatchNormalization", "QuantizeLinear", "Cast"]
    ),
    st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=3),
    st.dictionaries(
        st.sampled_from(["axis", "axes", "pads", "kernel_shape", "scales", "min", "epsilon", "to"]),
        generate_json_documents("a"),
        max_size=1,
    ),
)
def test_invalid_study_grids_raise_only_input_errors(op, shapes, attributes):
    with allow_short_input_errors():
        study = Study(dtypes="float32", draws=1, op={op: {"shapes": [shapes], "attributes": attributes}})
        assert list(StudyCaseGenerator(study))
