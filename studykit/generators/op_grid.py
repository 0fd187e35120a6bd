"""A study's override of one op's grid, and validation of a study's keys."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from ..errors import InputError, check_size, resolve_choice
from ..ops import input_distributions

PositiveCount = Annotated[int, Field(ge=1, strict=True)]
WrapInList = BeforeValidator(lambda value: [value] if isinstance(value, str | dict | BaseModel) else value)


class ValidatedModel(BaseModel):
    """A pydantic model that accepts keys in any letter case, and raises one short `InputError`."""

    def __init__(self, /, **keys: Any) -> None:
        """Validate `keys`, in any letter case; raise `InputError` for the first problem."""
        canonical_keys = {resolve_choice("key", key, type(self).model_fields): value for key, value in keys.items()}
        if len(canonical_keys) < len(keys):
            raise InputError("a key is given twice, in different letter case")
        try:
            super().__init__(**canonical_keys)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            key_path = ".".join(
                str(part) for part in error["loc"] if isinstance(part, str) and part not in ("str", "callable")
            )
            message = error["msg"].removeprefix("Value error, ")
            raise InputError(f"{key_path}: {message}" if key_path else message) from None


class OpGrid(ValidatedModel):
    """Overrides for an op's built-in grid. Omitted keys keep the built-in values."""

    shapes: list[list[list[Annotated[int, Field(ge=0, strict=True)]]]] = []  # each entry: one shape per input
    domains: Annotated[list[str], WrapInList] = []
    attributes: Annotated[list[dict[str, Any]], WrapInList] = []  # each entry is tried with each entry of shapes
    constant: bool = False  # the inputs after the first are initializers
    draws: PositiveCount | None = None

    @field_validator("domains")
    @classmethod
    def _canonicalize_domains(cls, expressions: list[str]) -> list[str]:
        """Return the domain `expressions` in canonical form, without duplicates."""
        return list(dict.fromkeys(map(input_distributions.canonicalize_domain, expressions)))

    @field_validator("shapes")
    @classmethod
    def _validate_shapes(cls, shapes: list[list[list[int]]]) -> list[list[list[int]]]:
        """Return `shapes`; raise `InputError` for an empty entry, over 8 axes, or too many elements."""
        for entry in shapes:
            if not entry or max(map(len, entry)) > 8:
                raise InputError("each entry needs one shape per input, of at most 8 axes")
            for shape in entry:
                check_size("an input", [max(n, 1) for n in shape])
        return shapes
