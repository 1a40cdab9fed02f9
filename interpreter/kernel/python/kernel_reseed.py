"""Makes each copy of a sandbox's memory draw its own random numbers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable

from kernel_hooks import after_import

# A generator that the user has seeded is left out: its sequence was asked for.
_unseeded: dict[str, Callable[[], object]] = {}


def watch_generators() -> None:
    """Arranges to learn whether a cell seeds the generators of random and numpy.random."""
    after_import("random", functools.partial(_watch, "setstate"))
    after_import("numpy.random", functools.partial(_watch, "set_state"))


def _watch(restorer: str, module: Any) -> None:
    """Wraps a module's seed function, and the function named restorer, to keep _unseeded up to date."""
    if not hasattr(module, "seed") or not hasattr(module, restorer):  # a user's file of that name
        return
    seed = _unseeded[module.__name__] = module.seed

    def noting(setter: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(setter)
        def set_and_note(*args: object, **options: object) -> object:
            outcome = setter(*args, **options)
            if any(value is not None for value in (*args, *options.values())):
                _unseeded.pop(module.__name__, None)
            else:
                _unseeded[module.__name__] = seed
            return outcome

        # pickle finds the wrapper by this name.
        set_and_note.__module__, set_and_note.__qualname__ = module.__name__, setter.__name__
        return set_and_note

    module.seed = noting(seed)
    setattr(module, restorer, noting(getattr(module, restorer)))


def reseed(_signal: int, _frame: object) -> None:
    """Handles the signal that follows a restore. It reseeds the unseeded generators, and each copy of OpenSSL."""
    for seed in list(_unseeded.values()):
        seed()
    if "_ssl" in sys.modules:
        sys.modules["_ssl"].RAND_add(os.urandom(48), 48)
    # The package cryptography has a copy of OpenSSL inside it. The module's name depends on the version.
    for name in "cryptography.hazmat.bindings._rust", "cryptography.hazmat.bindings._openssl":
        with contextlib.suppress(KeyError, AttributeError):
            module = sys.modules[name]
            getattr(module, "_openssl", module).lib.RAND_add(os.urandom(48), 48, 48)
    for path in _loaded_copies_of_openssl():
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes  # only here, so that a kernel starts without it

            library = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
            library.RAND_add(os.urandom(48), 48, ctypes.c_double(48))


def _loaded_copies_of_openssl() -> set[str]:
    """Returns the paths of the system's libcrypto, which any extension may use, and of those that wheels bring."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps}
    except OSError:
        return set()
    return {path for path in paths if os.path.basename(path).startswith("libcrypto")}
