"""Adjusts a library when a cell imports it, so that the kernel need import none."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, Callable


def after_import(name: str, adjust: Callable[[Any], None]) -> None:
    """Calls adjust with the named module once that has been imported, or at once if it has been already."""
    if name in sys.modules:
        adjust(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, adjust))


class _Finder:
    """Finds one module in the usual way, and makes its loader call adjust afterwards."""

    def __init__(self, name: str, adjust: Callable[[Any], None]) -> None:
        self._name, self._adjust, self._searching = name, adjust, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and isinstance(spec.loader, SourceFileLoader):  # other loaders may serve many modules
            execute = spec.loader.exec_module

            def execute_and_adjust(module: ModuleType) -> None:
                execute(module)
                self._adjust(module)

            setattr(spec.loader, "exec_module", execute_and_adjust)
        return spec
