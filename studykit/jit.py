"""Compile numerical loops with numba, and cache the machine code wherever a directory is writable."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_cached(**options: Any) -> Callable[[_Function], _Function]:
    """Return a decorator like `numba.njit(cache=True, **options)` that also works without a writable home directory."""

    def compile_function(function: _Function) -> _Function:
        """Compile `function` with numba's cache, falling back to studykit's cache directory."""
        try:
            return cast(_Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # numba can write neither beside the source nor in the home directory
            return cast(_Function, _compile_with_fallback_cache(function, options))

    return compile_function


def _compile_with_fallback_cache(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Compile `function` with the numba `options`, caching in studykit's cache directory, or nowhere if that fails."""
    from .file_writer import get_cache_directory

    config: Any = numba.config
    configured_directory = config.CACHE_DIR
    config.CACHE_DIR = str(get_cache_directory() / "numba")
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nothing is writable, so each process compiles again
        return numba.njit(**options)(function)
    finally:
        config.CACHE_DIR = configured_directory
