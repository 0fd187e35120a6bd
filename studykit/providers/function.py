"""A user's Python function as a provider: a callable object, or `python:function=file.py:name`."""

import ast
import hashlib
import importlib.metadata
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle

from ..case import Case
from .base import ARITHMETIC_MODEL_OPTIONS, ProviderUnavailableError
from .launch import LaunchConfig, LaunchKind
from .spec import FUNCTION_PROVIDER_NAME, ProviderSpec
from .subprocess_provider import SubprocessProvider


class FunctionProvider(SubprocessProvider):
    """Runs cases by calling a user's `function(model, inputs)` in a worker process."""

    is_user_function = True

    def __init__(self, spec: ProviderSpec, function: Callable[..., Any] | None = None) -> None:
        """Initialize for the callable `function`, or else for the one that the option `function` of `spec` names.

        The ARITHMETIC_MODEL_OPTIONS among the attributes of a callable `function` override the arithmetic model, and
        such a provider is not restorable. Raises InputError for an unknown option.
        """
        super().__init__(spec)
        if function is not None:
            self.arithmetic_model = self.arithmetic_model.apply_options(
                *(getattr(function, key, None) for key in ARITHMETIC_MODEL_OPTIONS)
            )
        self.function, self.function_path = function, self.options.pop("function", "")
        self.is_restorable = function is None
        self.reject_unknown_options(("function", "python", "timeout"))

    @classmethod
    def from_callable(cls, function: Callable[..., Any]) -> "FunctionProvider":
        """Return the provider for the callable `function`.

        Its attributes that are named in ARITHMETIC_MODEL_OPTIONS count as options.
        """
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
        return cls(ProviderSpec(FUNCTION_PROVIDER_NAME, "", {"function": name}), function)

    def get_worker_settings(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the worker's settings for loading the function, and its pickle if it is a callable object.

        Raises ProviderUnavailableError if the option `function` has no colon, or names a file that does not exist.
        """
        file = Path(self.function_path.rpartition(":")[0])
        if self.function is not None:
            buffers = [cloudpickle.dumps(self.function)]
            code = _get_source_code(self.function) + buffers[0]
        elif ":" not in self.function_path:
            raise ProviderUnavailableError(
                "name the function: python:function=file.py:name or python:function=module:name"
            )
        elif file.suffix == ".py" and not file.is_file():
            raise ProviderUnavailableError(f"{file}: no such file")
        else:
            buffers = []
            code = file.read_bytes() if file.suffix == ".py" else self.function_path.encode()
        # The hash serves as the release, so that results of an edited function can be told apart.
        version = hashlib.sha256(code).hexdigest()[:8]
        search_paths = [os.getcwd(), *(() if self.python else sys.path)]
        settings = {"backend": "function", "function": self.function_path, "path": search_paths, "version": version}
        return settings, buffers

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return a configuration that imports the function from its file or module.

        For a callable object, which exists only in this process, return one that only checks the recorded outputs.
        """
        if self.function is not None:
            return super().get_launch_config(case, release)
        location, _, name = self.function_path.rpartition(":")
        source_path = Path(location) if location.endswith(".py") else None
        settings = {"place": "kernel.py" if source_path else location, "function": name}
        requirements = ["numpy", *_list_imported_requirements(source_path, location)]
        return LaunchConfig(LaunchKind.FUNCTION, settings, requirements, source_path)


def _list_imported_requirements(source_file: Path | None, module: str) -> list[str]:
    """Return pinned requirements for the packages that `source_file` imports, or else for the one with `module`.

    numpy, onnx and modules that belong to no installed package are omitted.
    """
    module_names = {module}
    if source_file and source_file.is_file():
        statements = list(ast.walk(ast.parse(source_file.read_bytes())))
        module_names = {
            alias.name for statement in statements if isinstance(statement, ast.Import) for alias in statement.names
        }
        module_names |= {
            statement.module
            for statement in statements
            if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level
        }
    packages = {
        package for name in module_names for package in _get_package_distributions().get(name.partition(".")[0], ())[:1]
    }
    return [f"{package}=={importlib.metadata.version(package)}" for package in sorted(packages - {"numpy", "onnx"})]


_get_package_distributions = cache(importlib.metadata.packages_distributions)


def _get_source_code(function: Callable[..., Any]) -> bytes:
    """Return the source code of `function`, or b"" if it is not available.

    A function of an importable module is pickled by name alone, so its code must be hashed too.
    """
    try:
        return inspect.getsource(function).encode()
    except (OSError, TypeError):  # it has no file, and is then pickled whole, or it is no function
        return b""
