"""The kit's own emulations as providers. They represent no hardware, and every row says so."""

from dataclasses import replace

from ..arithmetic import KernelConfig
from ..arithmetic.arithmetic_model import TF32
from ..arithmetic.matrix_units import TF32_OPERANDS
from ..arithmetic.summation_orders import SUMMATION_ORDERS
from ..bounds.oracle import Oracle, Variant
from ..case import Case
from ..diagnosis.emulations import KERNEL_SWITCHES, enable_switches
from ..diagnosis.fault_catalogue import FAULT_NAMES, generate_faults
from ..errors import InputError, resolve_choice
from ..formats import RoundingMode
from ..graph import EvaluationOptions
from ..ops import OPS, MissingFormulaError
from ..verdicts import Verdict
from ..version import __version__
from .base import Outcome, Provider, RunStatus
from .spec import ProviderSpec

_TF32_ROUNDING_MODES = {
    "nearest": RoundingMode.NEAREST,
    "away": RoundingMode.TIES_AWAY,
    "cut": RoundingMode.TOWARD_ZERO,
}


class EmulatedProvider(Provider):
    """Runs cases in an emulated arithmetic, optionally with an injected fault.

    Examples: `emulated:precision=float16,order=pairwise,fma=1,algorithm=folded`, `emulated:unit=hopper` and
    `emulated:fault=axis`.
    """

    def __init__(self, spec: ProviderSpec) -> None:
        """Parse the emulation's options from `spec`; raise InputError for an invalid one."""
        # Here `operands` may name a rounding mode instead of a format, which the base class would refuse.
        rounding_name = spec.options.get("operands", "").strip().lower()
        is_rounding_mode = rounding_name in _TF32_ROUNDING_MODES
        model_options = {
            key: value for key, value in spec.options.items() if not (key == "operands" and is_rounding_mode)
        }
        super().__init__(spec, options=model_options)
        self.release = f"studykit {__version__}"
        self.device = "an emulation, not hardware"
        pop_option = self.options.pop
        matrix_unit = self._resolve_matrix_unit()
        operand_rounding = _TF32_ROUNDING_MODES.get(rounding_name, RoundingMode.NEAREST)
        split_length_text = pop_option("part", "0")
        if not split_length_text.isdecimal():
            raise InputError(f"the provider option part needs a number of terms, not {split_length_text[:80]!r}")
        order = resolve_choice("summation order", pop_option("order", "sequential"), SUMMATION_ORDERS)
        switches = [
            key for key in KERNEL_SWITCHES if resolve_choice(f"value of {key}", pop_option(key, "0"), "01") == "1"
        ]
        algorithms = {
            variant.name for op in OPS.values() for variant in op.variants if variant.verdict is Verdict.ROUNDING
        }
        algorithm, fault = pop_option("algorithm", None), pop_option("fault", None)
        self.fault = fault and resolve_choice("fault", fault, FAULT_NAMES)
        evaluation_options = EvaluationOptions(algorithm and resolve_choice("algorithm", algorithm, algorithms))
        kernel_config = KernelConfig(
            order, operand_rounding=operand_rounding, matrix_unit=matrix_unit, split_length=int(split_length_text)
        )
        kernel_config = enable_switches(kernel_config, switches)
        self.correct_variant = Variant("", Verdict.ROUNDING, "", evaluation_options, kernel_config=kernel_config)
        self.reject_unknown_options(("order", "algorithm", "fault", "part", *KERNEL_SWITCHES))

    def _resolve_matrix_unit(self) -> str | None:
        """Return the name of the matrix unit that the `unit` option selects, or None if it selects none.

        Without that option, all units are removed from `arithmetic_model`. Raises InputError if the option selects
        several units, or one without the tf32 that the model requires.
        """
        if "unit" not in self.spec.options:
            self.arithmetic_model = replace(self.arithmetic_model, matrix_units=())
        if len(self.arithmetic_model.matrix_units) > 1:
            raise InputError(f"name the matrix unit to emulate: {', '.join(self.arithmetic_model.matrix_units)}")
        matrix_unit = next(iter(self.arithmetic_model.matrix_units), None)
        if matrix_unit and self.arithmetic_model.operands == TF32 and not TF32_OPERANDS.get_datapath(matrix_unit):
            raise InputError(f"the matrix unit {matrix_unit} has no tf32")
        return matrix_unit

    def run(self, case: Case) -> Outcome:
        """Emulate `case`, with the injected fault if that applies to it, and return the outcome.

        A missing formula gives an `unsupported` outcome, and an InputError a `failed` one.
        """
        try:
            variant = self.correct_variant
            if self.fault:  # if the fault does not apply to the case, the result is correct
                faults = generate_faults(Oracle(case, self.arithmetic_model))
                variant = next((fault for fault in faults if fault.name == self.fault), variant)
            return Outcome(variant.compute_emulation(case, self.arithmetic_model).outputs)
        except MissingFormulaError as missing_formula:
            return Outcome(status=RunStatus.UNSUPPORTED, message=f"The emulation lacks {missing_formula}.")
        except InputError as error:
            return Outcome(status=RunStatus.FAILED, message=str(error))
