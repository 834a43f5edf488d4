"""Compiling loops over arrays with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(**options: Any) -> Callable[[Any], Any]:
    """Return a decorator that compiles a function with these numba options. The result releases the interpreter lock.

    The machine code is cached on disk. Where the installation, the home folder and NUMBA_CACHE_DIR are all read-only,
    as under Apptainer, each process compiles it anew.
    """

    def decorate(function: Any) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # numba found no folder to write to.
            return njit(nogil=True, **options)(function)

    return decorate
