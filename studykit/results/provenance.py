"""The provenance that is stored with result rows."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from ..version import __version__

UNFINISHED_WARNING = (
    "A study is unfinished, or has rows of an earlier build, so its tolerances may not hold: run it again."
)


class Provenance(BaseModel):
    """The studykit version, study and providers that produced a set of rows."""

    kit: str = __version__
    study: dict[str, Any] | None = None  # the study's definition, if the rows come from a study
    providers: list[str] = []  # the labels of the providers that ran it
    missing: dict[str, str] = {}  # the reason why each other provider could not run
    finished: bool = True
    notes: list[str] = []  # messages that the command printed in addition to its rows


def deduplicate_provenances(provenances: Iterable[Provenance]) -> list[Provenance]:
    """Return `provenances` without duplicates, and without unfinished entries of studies that have since finished."""
    unique_by_json = {provenance.model_dump_json(): provenance for provenance in provenances}
    finished_studies = [
        (provenance.study, provenance.providers) for provenance in unique_by_json.values() if provenance.finished
    ]
    return [
        provenance
        for provenance in unique_by_json.values()
        if provenance.finished or (provenance.study, provenance.providers) not in finished_studies
    ]
