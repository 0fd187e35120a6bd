"""Judge a conversion: whether a change of type explains how a model's exact result differs from its original's."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from ..arithmetic import ArithmeticModel
from ..bounds.oracle import Oracle
from ..case import Case
from ..diagnosis.explanation import Explanation
from ..formats import get_dtype_name, get_float_format, is_float, round_to_dtype
from ..graph.conversion import is_quantized, substitute_converted_weights
from ..verdict import CaseJudge
from ..verdicts import FLAGGED, Verdict
from .clipped_bias import find_clipped_biases
from .extra_columns import Conversion, ConversionCheck

_checks_by_judge: WeakKeyDictionary[CaseJudge, dict[str, ConversionCheck]] = WeakKeyDictionary()


def check_conversion(judge: CaseJudge, oracle: Oracle, output_name: str | None) -> ConversionCheck:
    """Return whether a change of dtype explains how output `output_name` differs from that of the original model.

    `judge.case` must have an original. If `output_name` is None, return the check of the worst output. The checks are
    cached per `judge`, so `oracle` is used only on the first call.
    """
    if judge not in _checks_by_judge:
        assert judge.case.original_case
        _checks_by_judge[judge] = _judge_outputs(judge.case, judge.case.original_case, oracle)
    if output_name:
        return _checks_by_judge[judge][output_name]
    return max(_checks_by_judge[judge].values(), key=lambda check: list(Conversion).index(check.conversion))


def _judge_outputs(converted: Case, original: Case, oracle: Oracle) -> dict[str, ConversionCheck]:
    """Judge the exact outputs of `converted`, taken from `oracle`, against `original`; return checks by name.

    If `converted` is quantized, nothing is judged: a check is `DIFFERENT` if a clipped bias harms its output, and
    otherwise `QUANTIZED`.
    """
    original_names = dict(zip(converted.outputs, original.outputs, strict=True))
    names = oracle.case.outputs
    original = replace(original, outputs=[original_names[name] for name in names])
    if is_quantized(converted, oracle.trace.dtypes.values(), (x.dtype for x in original.tensors.values())):
        clipped_biases = find_clipped_biases(replace(converted, outputs=names), original)
        return dict.fromkeys(names, ConversionCheck(Conversion.QUANTIZED, None)) | {
            name: ConversionCheck(Conversion.DIFFERENT, None, biases) for name, biases in clipped_biases.items()
        }

    reference, arithmetic_model = _build_reference(converted, original, oracle)
    reference_judge = CaseJudge(reference)
    reference_oracle = reference_judge.get_oracle(arithmetic_model)
    dtypes = {
        name: expectation.dtype
        for name, expectation in zip(reference_oracle.case.outputs, reference_oracle.baseline_bounds, strict=True)
    }
    exact_outputs = [
        round_to_dtype(expected.exact, dtypes.get(name, expected.dtype))
        for name, expected in zip(reference.outputs, oracle.baseline_bounds, strict=True)
    ]
    judgements = reference_judge.judge_each_output(exact_outputs, arithmetic_model)
    return {name: _classify_conversion(judgements[original_names[name]].explanation) for name in names}


def _build_reference(converted: Case, original: Case, oracle: Oracle) -> tuple[Case, ArithmeticModel]:
    """Return the case and the arithmetic model against which the exact outputs of `converted` are judged.

    Their error bound admits a change of dtype and no more. If the narrowest float dtype of over 8 bits in the trace of
    `oracle` is no less precise than the most precise of `original`, return `original` and the default model. Otherwise
    return `original` with its weights rounded as in `converted`, and the default model; or, if the weights cannot be
    paired, `original` and a model that stores every tensor in that narrowest dtype.
    """
    original_epsilons = [get_float_format(x.dtype).eps for x in original.tensors.values() if is_float(x.dtype)]
    float_dtypes = [dtype for dtype in oracle.trace.dtypes.values() if is_float(dtype) and dtype.itemsize > 1]
    narrowest_dtype = max(float_dtypes, key=lambda dtype: get_float_format(dtype).eps, default=None)
    original_epsilon = min(original_epsilons, default=get_float_format("float32").eps)
    if narrowest_dtype is None or get_float_format(narrowest_dtype).eps <= original_epsilon:
        return original, ArithmeticModel()
    if substituted_case := substitute_converted_weights(original, converted, narrowest_dtype):
        return substituted_case, ArithmeticModel()
    return original, ArithmeticModel(storage=get_dtype_name(narrowest_dtype))


def _classify_conversion(explanation: Explanation) -> ConversionCheck:
    """Return a `TYPE_ONLY` check if `explanation` is `rounding`, `DIFFERENT` if it is flagged, else `UNDECIDED`.

    The last two include `explanation`.
    """
    if explanation.verdict is Verdict.ROUNDING:
        return ConversionCheck(Conversion.TYPE_ONLY, None)
    conversion = Conversion.DIFFERENT if explanation.verdict in FLAGGED else Conversion.UNDECIDED
    return ConversionCheck(conversion, explanation)
