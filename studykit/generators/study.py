"""A study: which ops to sweep, in which types, on which providers."""

import tomllib
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..case import Case
from ..errors import InputError, read_text
from ..file_writer import expand_user_path
from ..formats import parse_dtype
from ..ops import OPS, get_op
from ..providers import make_provider, split_provider_list
from .op_grid import OpGrid, PositiveCount, ValidatedModel, WrapInList
from .study_cases import StudyCaseGenerator

_DEFAULT_STUDY = tomllib.loads(read_text(Path(__file__).with_name("default.toml")))
_SplitNames = BeforeValidator(lambda value: split_provider_list(value) if isinstance(value, str) else value)


class Study(ValidatedModel):
    """A study definition: which ops to test, in which dtypes, on which providers.

    It takes the same keys as a study file, which docs/studies.md describes.

    Attributes:
        ops: Op names, or "all" for every op that has a grid.
        dtypes: The names of the tensor types to test.
        providers: Provider names or functions.
        seed: The seed from which all inputs are sampled.
        draws: The number of random input sets for each configuration and domain.
        evidence: Whether to also measure emulations and faults, which tolerance rows cite.
        op: Overrides of the built-in grids, by op name.

    Raises:
        InputError: If a key or value is invalid.
    """

    ops: Annotated[list[str], _SplitNames, Field(min_length=1)] = _DEFAULT_STUDY["ops"]
    dtypes: Annotated[list[str], _SplitNames, Field(min_length=1)] = _DEFAULT_STUDY["dtypes"]
    providers: Annotated[list[str | Callable[..., Any]], _SplitNames] = Field(default=[])
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    draws: PositiveCount | None = None
    evidence: bool = True  # also measure emulations and faults, which tolerance rows cite
    op: dict[str, Annotated[list[OpGrid], WrapInList]] = Field(default={})  # several grids for one op add up

    @field_validator("ops")
    @classmethod
    def _resolve_op_names(cls, names: list[str]) -> list[str]:
        """Return the canonical op names for `names`; "all" selects every op that has a grid."""
        selects_all = "all" in (name.lower() for name in names)
        if selects_all:
            return [name for name, op in OPS.items() if op.grid]
        return list(dict.fromkeys(get_op(name).name for name in names))

    @field_validator("dtypes")
    @classmethod
    def _resolve_dtype_names(cls, names: list[str]) -> list[str]:
        """Return the canonical dtype names for `names`, without duplicates."""
        return list(dict.fromkeys(parse_dtype(name).name for name in names))

    @field_validator("providers")
    @classmethod
    def _resolve_providers(cls, providers: list[Any]) -> list[Any]:
        """Return `providers` without duplicates, with each name replaced by its canonical specification."""
        canonical_providers = (
            provider if callable(provider) else str(make_provider(provider).spec) for provider in providers
        )
        return list(dict.fromkeys(canonical_providers))

    @field_validator("op")
    @classmethod
    def _resolve_grid_names(cls, grids: dict[str, list[OpGrid]]) -> dict[str, list[OpGrid]]:
        """Return `grids` keyed by canonical op names."""
        return {get_op(name).name: grid for name, grid in grids.items()}

    @model_validator(mode="after")
    def _validate_grid_ops(self) -> Self:
        """Default `ops` to the ops that have a grid override; raise `InputError` if an overridden op is not in `ops`."""
        if self.op and "ops" not in self.model_fields_set:
            self.ops = list(self.op)
        for name in self.op.keys() - set(self.ops):
            raise InputError(f"[op.{name}] is given, but {name} is not in ops")
        return self

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Study":
        """Read a study file.

        Args:
            path: The TOML file.

        Returns:
            The study that the file defines.

        Raises:
            InputError: If the file is unreadable, empty or invalid.
        """
        text = read_text(expand_user_path(path))
        if not text.strip():
            raise InputError(f"{path}: the file is empty")
        try:
            return cls(**tomllib.loads(text))
        except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
            raise InputError(f"{path}: {error}") from None

    def with_(self, **changes: Any) -> "Study":
        """Return a copy of the study with some keys replaced.

        Args:
            **changes: New values by key. None leaves a key unchanged.

        Returns:
            The new study. Grid overrides of ops that it no longer has are dropped.

        Raises:
            InputError: If a key or value is invalid.
        """
        changes = {key: value for key, value in changes.items() if value is not None}
        ops = Study(ops=changes.get("ops", self.ops)).ops
        changes.setdefault("op", {name: grids for name, grids in self.op.items() if name in ops})
        return Study(**dict(self) | changes)

    def names(self) -> list[str]:
        """List the study's cases without generating or running them.

        Returns:
            The name of each case.
        """
        return list(StudyCaseGenerator(self).iterate_case_names())

    def list_named_ops(self) -> list[str]:
        """Return `ops`, or an empty list if they equal the default study's ops or those that "all" selects."""
        return [] if self.ops in (_DEFAULT_STUDY["ops"], self._resolve_op_names(["all"])) else self.ops

    def dump_definition(self) -> dict[str, Any]:
        """Return the keys that determine the study's cases, as JSON-compatible data."""
        return self.model_dump(mode="json", exclude={"providers"})


def regenerate_cases(definitions: Sequence[dict[str, Any]], name: str) -> Iterator[Case]:
    """Yield the cases called `name` from the stored study `definitions`, for rows without a generator spec."""
    op = name.partition(" ")[0]
    for definition in definitions:
        if op in definition["ops"]:
            yield from StudyCaseGenerator(Study(**definition).with_(ops=[op])).find_cases(name)
