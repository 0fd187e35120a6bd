"""Judge the outputs that a case directory stores, when the command runs another provider than `recorded`."""

from dataclasses import replace

from ..arithmetic import ArithmeticModel
from ..errors import InputError
from ..execution.runner import judge_outcome
from ..frontends.onnx.load_warnings import LoadWarnings
from ..providers import Outcome, Provider, make_providers
from ..providers.spec import shorten_paths
from ..results.record import CaseMetadata, Record, Unjudged
from ..verdict import CaseJudge
from ..verdicts import FLAGGED, Verdict


class StoredOutputCheck:
    """Reports flagged or unreadable stored outputs: as rows of the provider `recorded`, or as notes."""

    def __init__(self, precision: str | None, notes: LoadWarnings, adds_rows: bool) -> None:
        """Judge at the declared `precision`; report as rows if `adds_rows` is true, and otherwise in `notes`."""
        (self.provider,) = make_providers("recorded", precision)
        self.notes, self.adds_rows = notes, adds_rows
        self.row_count = 0

    def check_case(self, judge: CaseJudge, screening_model: ArithmeticModel) -> list[Record]:
        """Judge the stored outputs of `judge.case`, and return records for those that are flagged or unreadable.

        If `adds_rows` is false, a note is added instead and the list is empty. `judge` has already computed the error
        bounds of `screening_model`. If that is this check's own model without matrix units and separate bias, and thus
        stricter, outputs that pass it need no second evaluation.
        """
        case = judge.case
        try:
            arrays = case.saved_output_reader() if case.saved_output_reader else {}
        except InputError as error:
            explanation = Unjudged(Verdict.FAILED, f"The stored outputs were not judged: {shorten_paths(str(error))}")
            record = Record(
                CaseMetadata.from_case(case, ""), self.provider.platform, self.provider.arithmetic_model, explanation
            )
            return self._report_records([record], f"{case.name}: the stored outputs were not judged. {error}")
        if not arrays:
            return []
        if len(arrays) < len(case.outputs):
            case = replace(case, outputs=list(arrays), source_model=None, original_case=None)
            judge = CaseJudge(case)
        outputs, recorded_model = list(arrays.values()), self.provider.arithmetic_model
        is_stricter = screening_model == replace(recorded_model, matrix_units=(), separate_bias=False, is_cpu=True)
        if not judge.is_flagged(outputs, screening_model if is_stricter else recorded_model):
            return []
        records = judge_outcome(CaseJudge(replace(case, recorded_outputs=outputs)), self.provider, Outcome(outputs))
        flagged_records = [record for record in records if record.verdict in FLAGGED]
        if not flagged_records:
            return []
        note = f"{case.name}: the stored output of {case.dataset} is {flagged_records[0].verdict}; --provider recorded says why."
        return self._report_records(flagged_records, note)

    def list_providers(self) -> list[Provider]:
        """Return the provider of the rows that were added, if there are any."""
        return [self.provider] if self.row_count else []

    def _report_records(self, records: list[Record], note: str) -> list[Record]:
        """Return `records` if this check adds rows. Otherwise add `note` instead, and return an empty list.

        Returned records are counted in `row_count`, and explained by a general note.
        """
        if not self.adds_rows:
            self.notes.add(note)
            return []
        self.notes.add("The rows of the provider recorded are stored outputs, the files output_N.pb, that do not pass.")
        self.row_count += len(records)
        return records
