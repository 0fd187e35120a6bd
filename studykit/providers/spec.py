"""The syntax of a provider specification: `name[@release][:option=value,…]`."""

import hashlib
import re
from dataclasses import dataclass

from ..errors import InputError

FUNCTION_PROVIDER_NAME = "python"
_SPEC_PATTERN = re.compile(r"([A-Za-z][\w-]*)\s*(?:@\s*([^:\s]*))?\s*(?::(.*))?", re.DOTALL)
_RELEASE_PATTERN = re.compile(r"\d+(\.\d+){0,3}([.-]?[a-z]+[.\d]*)?")
_OPTION_SEPARATOR = re.compile(r",\s*(?=[A-Za-z_][\w.]*\s*=)")  # any other comma belongs to a value
# The directories of an absolute path.
_DIRECTORY_PATTERN = re.compile(r"(?<![^=\s])(?:[A-Za-z]:|~)?[/\\](?:[^,=:]*[/\\])?")


@dataclass(frozen=True)
class ProviderSpec:
    """A provider's name, release and options."""

    name: str
    release: str
    options: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "ProviderSpec":
        """Parse `text`, as a user writes a provider; raise InputError if it is malformed.

        Whether the name exists is checked by the registry.
        """
        match = _SPEC_PATTERN.fullmatch(text.strip())
        if not match:
            raise InputError(f"cannot read the provider {text[:80]!r}; write name[@release][:option=value,...]")
        if match[2] is not None and not _RELEASE_PATTERN.fullmatch(match[2]):
            raise InputError(f"{match[2][:80]!r} is not a release; write it like {match[1]}@1.26.0")
        options: dict[str, str] = {}
        for option in _OPTION_SEPARATOR.split(match[3]) if match[3] else ():
            key, equals, value = (part.strip() for part in option.partition("="))
            if not key or not equals:
                raise InputError(f"the provider option {option[:80]!r} needs the form option=value")
            if key in options:
                raise InputError(f"the provider option {key[:80]!r} is given twice")
            options[key] = value
        return cls(match[1], match[2] or "", options)

    @property
    def is_python_function(self) -> bool:
        """Whether this names the provider that calls a user's Python function."""
        return self.name == FUNCTION_PROVIDER_NAME

    def get_runtime_option(self, name: str, default: str = "") -> str:
        """Return the option `name`, written with or without the prefix `ep.`, or `default` if it is absent or empty."""
        return self.options.get(name) or self.options.get(f"ep.{name}") or default

    def is_option_enabled(self, name: str, default: bool = False) -> bool:
        """Return False if the runtime option `name` is "0" or "false", `default` if it is absent or empty, else True."""
        return self.get_runtime_option(name, str(default)).lower() not in ("0", "false")

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return self.name + (f"@{self.release}" if self.release else "") + (f":{options}" if options else "")


def make_public_label(text: str) -> str:
    """Return the provider specification `text` as results label it, with directories replaced by a short hash.

    Directories are private, and the hash still distinguishes them.
    """
    return _DIRECTORY_PATTERN.sub(lambda match: f"dir-{hashlib.sha256(match[0].encode()).hexdigest()[:4]}/", text)


def shorten_paths(text: str) -> str:
    """Return the message `text` with each absolute path shortened to its last two directories and its file name."""
    return _DIRECTORY_PATTERN.sub(lambda match: "/".join(["...", *re.split(r"[/\\]", match[0])[1:][-3:]]), text)


def split_provider_list(text: str) -> list[str]:
    """Split the comma-separated providers in `text`, keeping each one's options with it."""
    providers: list[str] = []
    for item in filter(None, (part.strip() for part in text.split(","))):
        if providers and ":" in providers[-1] and "=" in item.partition(":")[0]:
            providers[-1] += f",{item}"
        else:
            providers.append(item)
    return providers
