"""The parsing of provider specifications and their options."""

import pytest
from fuzzing import allow_short_input_errors, generate_token_strings
from hypothesis import given

from studykit import InputError
from studykit.providers import ProviderSpec, make_provider, split_provider_list


@given(
    generate_token_strings(
        "cpu",
        "webnn",
        "emulated",
        "qnn",
        "@",
        "1.26.0",
        ":",
        ",",
        "=",
        "precision",
        "timeout",
        "batch",
        "fault",
        " ",
        "1",
    )
)
def test_provider_names_round_trip_or_raise_input_errors(text):
    for name in split_provider_list(text):
        with allow_short_input_errors():
            assert ProviderSpec.parse(str(ProviderSpec.parse(name))) == ProviderSpec.parse(name)
            assert make_provider(make_provider(name).label).label == make_provider(name).label


@pytest.mark.parametrize(
    "provider, name, expected",
    [
        ("openvino:ep.device_type=GPU", "device_type", "GPU"),
        ("webgpu:ep.preserveDevice=0", "preserveDevice", "0"),
        ("qnn:ep.offload_graph_io_quantization=1", "offload_graph_io_quantization", "1"),
    ],
)
def test_a_default_does_not_replace_a_prefixed_option(provider, name, expected):
    assert make_provider(provider).get_runtime_options()[name] == expected


def test_an_option_with_and_without_its_prefix_is_rejected():
    with pytest.raises(InputError, match="given twice"):
        make_provider("openvino:device_type=CPU,ep.device_type=GPU")


def test_provider_specs_are_parsed_and_normalized():
    spec = ProviderSpec.parse(" webgpu@0.5.0:a=1, flags=--x=A,B,python=C:\\py.exe")
    assert spec == ProviderSpec("webgpu", "0.5.0", {"a": "1", "flags": "--x=A,B", "python": "C:\\py.exe"})
    assert split_provider_list("cpu, webgpu:a=1,b=2,qnn:c=3,") == ["cpu", "webgpu:a=1,b=2", "qnn:c=3"]
    assert make_provider("CPUExecutionProvider").label == make_provider("CPU").label == "cpu"
    assert make_provider("directml").execution_provider == "DmlExecutionProvider"
