"""Restore the provider of a stored row from its label."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path

from ..file_writer import get_cache_directory, write_atomically
from ..providers import Provider, ProviderSpec, make_provider
from ..providers.base import USER_CODE_OPTIONS
from ..providers.spec import make_public_label

_CODE_OPTIONS = USER_CODE_OPTIONS | {"browser", "flags"}  # the options that say which code to run


def references_code(label: str) -> bool:
    """Return True if the provider `label` is a Python function, has one of `_CODE_OPTIONS`, or has a path as a value.

    Any option value with a slash or a backslash counts as a path. A result directory may come from anyone, so such a
    label alone is not trusted enough to run what it names.
    """
    spec = ProviderSpec.parse(label)
    keys = {key.removeprefix("ep.") for key in spec.options}
    has_path_value = any(set("/\\") & set(value) for value in spec.options.values())
    return spec.is_python_function or bool(keys & _CODE_OPTIONS) or has_path_value


def _get_spec_cache_path(label: str) -> Path:
    """Return the path in the user's cache that stores the full specification of the provider `label`."""
    return get_cache_directory() / "providers" / hashlib.sha256(label.encode(errors="replace")).hexdigest()[:32]


def cache_provider_spec(provider: Provider) -> None:
    """Save the specification of `provider`, with absolute paths, in the user's cache if its label names code.

    Does nothing if `provider` is not restorable. Write errors are ignored.
    """
    if not references_code(provider.label) or not provider.is_restorable:
        return
    options = {key: _make_option_absolute(key, value) for key, value in provider.spec.options.items()}
    with contextlib.suppress(OSError):
        write_atomically(_get_spec_cache_path(provider.label), str(replace(provider.spec, options=options)).encode())


def _make_option_absolute(key: str, value: str) -> str:
    """Return `value` with an absolute path if the option `key` names an existing code file; else unchanged."""
    file, colon, name = value.rpartition(":") if key == "function" else (value, "", "")
    return f"{Path(file).absolute()}{colon}{name}" if key in _CODE_OPTIONS and Path(file).is_file() else value


def restore_provider(label: str, user_spec: str | None = None) -> Provider | None:
    """Return a new provider for a stored `label`, or None if `label` names code that this user has not run.

    The specification is `user_spec`, the provider as the user names it now, if that matches `label`. Otherwise it is
    `label` itself or, if `references_code(label)`, the one that `cache_provider_spec` saved.
    """
    if user_spec and label in (user_spec, make_public_label(user_spec)):
        spec_text = user_spec
    elif not references_code(label):
        spec_text = label
    elif _get_spec_cache_path(label).is_file():
        spec_text = _get_spec_cache_path(label).read_text(encoding="utf-8")
    else:
        return None
    provider = make_provider(spec_text)
    provider.label = label
    return provider


def pin_provider_release(provider: Provider, release: str) -> Provider:
    """Return the started `provider` if it runs `release`; otherwise close it and return a new one pinned to `release`.

    The new provider is not yet started. `provider` is also returned unchanged if it runs the user's code, already names
    a release or has no `release_package`, or if `release` names no version.
    """
    expected_releases = provider.parse_release(release)
    if not provider.release_package or provider.runs_user_code or provider.spec.release or not expected_releases:
        return provider
    if provider.parse_release(provider.release) == expected_releases:
        return provider
    provider.close()
    pinned_provider = make_provider(str(replace(provider.spec, release=list(expected_releases.values())[-1])))
    pinned_provider.label = provider.label
    pinned_provider.set_requested_precision(provider.requested_precision)
    return pinned_provider
