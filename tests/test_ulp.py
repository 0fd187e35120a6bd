"""ULP distances and errors, compared with ranks, `nextafter` and gfloat."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from studykit import InputError, ulp_distance, ulp_error
from studykit.formats import DTYPES, FORMATS, is_float, round_to_dtype, round_to_precision, widen_array

NARROW_FLOAT_NAMES = [name for name, dtype in DTYPES.items() if is_float(dtype) and dtype.itemsize <= 2]
GFLOAT_FORMAT_NAMES = {
    "float16": "binary16",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "ocp_e4m3",
    "float8_e5m2": "ocp_e5m2",
    "float6_e2m3fn": "ocp_e2m3",
    "float6_e3m2fn": "ocp_e3m2",
    "float4_e2m1fn": "ocp_e2m1",
}


def list_all_values(name):
    """Return every bit pattern of the float format `name`, as an array of that dtype."""
    dtype = DTYPES[name]
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("name", NARROW_FLOAT_NAMES)
def test_distance_is_the_difference_in_rank(name):
    values = list_all_values(name)
    widened = widen_array(values)
    rank = np.searchsorted(np.unique(widened[np.isfinite(widened)]), widened)
    # All pairs of the 8-bit formats; every value against 300 others for the 16-bit ones.
    others = np.arange(values.size) if values.size <= 256 else np.r_[0:65536:256, 1:65536:2048, 0x7BFF, 0xFBFF, 0x7F7F]
    actual = ulp_distance(values[:, None], values[others])
    a, b = widened[:, None], widened[others]
    special = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.iinfo(actual.dtype).max)
    expected = np.where(np.isfinite(a) & np.isfinite(b), np.abs(rank[:, None] - rank[others]), special)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("name", GFLOAT_FORMAT_NAMES)
def test_values_rounding_and_errors_agree_with_gfloat(name):
    info = getattr(gfloat.formats, f"format_info_{GFLOAT_FORMAT_NAMES[name]}")
    values = list_all_values(name)
    decoded = gfloat.decode_ndarray(info, np.arange(values.size))
    assert np.array_equal(decoded, widen_array(values), equal_nan=True)
    finite = np.unique(decoded[np.isfinite(decoded)])
    low, step = finite[:-1], np.diff(finite)
    for fraction in (0.25, 0.5 - 2**-30, 0.5, 0.5 + 2**-30):  # the last two would show a double rounding
        exact = low + fraction * step
        rounded = round_to_dtype(exact, DTYPES[name])
        assert np.array_equal(widen_array(rounded), gfloat.round_ndarray(info, exact))
        assert np.array_equal(round_to_precision(exact, FORMATS[name]), widen_array(rounded))
        assert np.array_equal(ulp_error(rounded, exact), (widen_array(rounded) - exact) / step)


def test_bfloat16_is_rounded_once():
    assert float(round_to_dtype(1 + 2**-8 + 2**-30, ml_dtypes.bfloat16)) == 1 + 2**-7


@pytest.mark.parametrize("name", ["int2", "int4", "uint4", "int8", "uint8"])
def test_narrow_integer_distance_is_the_absolute_difference(name):
    info = ml_dtypes.iinfo(DTYPES[name])
    integers = np.arange(info.min, info.max + 1)
    values = integers.astype(DTYPES[name])
    assert np.array_equal(ulp_distance(values[:, None], values), np.abs(integers[:, None] - integers))


@given(st.integers(-(2**63), 2**63 - 1), st.integers(-(2**63), 2**63 - 1))
def test_int64_never_overflows(a, b):
    assert int(ulp_distance(np.int64(a), np.int64(b))) == abs(a - b)


@given(st.sampled_from([32, 64]), st.data())
def test_distance_counts_nextafter_steps(width, data):
    scalar_type = np.dtype(f"float{width}").type
    start = end = scalar_type(data.draw(st.floats(width=width, allow_nan=False, allow_infinity=False)))
    steps = data.draw(st.integers(0, 20))
    with np.errstate(over="ignore"):
        for _ in range(steps):
            end = np.nextafter(end, scalar_type(np.inf))
    expected = steps if np.isfinite(end) else 2**width - 1
    assert ulp_distance(start, end) == ulp_distance(end, start) == expected


@given(st.floats(-3e38, 3e38))
def test_a_correctly_rounded_value_is_within_half(exact):
    assert abs(ulp_error(np.float32(exact), exact)) <= 0.5


def test_zeros_subnormals_infinities_and_nans_have_defined_errors():
    float16 = np.float16
    assert ulp_distance(float16(65504), float16(-65504)) == 63486
    assert ulp_distance(np.float32(0), np.float32(-0.0)) == 0
    assert ulp_error(np.nextafter(float16(1), float16(0)), 1.0) == -0.5
    assert ulp_error(float16(1), 1 - 2.0**-11) == 1
    assert ulp_error(float16(2.0**-24), 0.0) == 1
    actual = np.array([np.nan, np.inf, np.inf, np.inf, np.nan, 1, 1, -np.inf], float16)
    exact = [np.nan, np.inf, 65520, 65519, 1, np.nan, np.inf, np.inf]
    assert ulp_error(actual, exact).tolist() == [0, 0, 0, np.inf, np.inf, np.inf, -np.inf, -np.inf]
    assert ulp_error(1.7e308, -1.7e308) == 2 * (1.7e308 / 2.0**971)


def test_strides_scalars_empty_arrays_and_byte_order_are_supported():
    a = np.arange(2**21, dtype=np.float32).reshape(2048, 1024)
    b = np.nextafter(a, np.float32(np.inf))
    assert (ulp_distance(a, b) == 1).all()
    assert (ulp_distance(a.T[::-2, 1::3], b.T[::-2, 1::3]) == 1).all()
    assert ulp_distance(a.astype(">f4"), b).max() == 1
    assert ulp_distance(a[:0], np.float32(1)).shape == ulp_error(a[:0], 1.0).shape == (0, 1024)
    assert isinstance(ulp_distance(1.0, 2.0), np.uint64)


def test_mixed_formats_are_rejected():
    with pytest.raises(InputError, match="mixed formats"):
        ulp_distance(np.float16(1), np.float32(1))
    with pytest.raises(InputError, match="floating-point"):
        ulp_error(np.int8(1), 1.0)
