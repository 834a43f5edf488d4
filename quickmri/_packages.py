"""Keeping quickmri's packages apart from a user's own.

They have common names, and a research project often has its own `models/` or `tasks/`. Where it does, Python would
hand those to quickmri. So the user's are set aside for the length of a call, and put back afterwards.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("flows", "tasks", "models", "infra")
ROOT = Path(__file__).resolve().parents[1]
_ONE_CALL_AT_A_TIME = threading.RLock()
_set_aside: dict[str, ModuleType] = {}
"""quickmri's modules between two calls, while the user's have their names."""


def _is_the_users(name: str) -> bool:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = spec.origin if (spec := PathFinder.find_spec(name)) else None
        if file is None:  # A folder without __init__.py gives way to quickmri's package.
            return False
    return file is None or Path(file).resolve().parent != ROOT / name


def _take_modules(packages: list[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@contextmanager
def own_packages() -> Iterator[None]:
    """Let the names of quickmri's packages mean those packages."""
    with _ONE_CALL_AT_A_TIME:
        if clashing := [name for name in PACKAGES if _is_the_users(name)]:
            users = _take_modules(clashing)
            sys.modules.update({name: each for name, each in _set_aside.items() if name.partition(".")[0] in clashing})
            sys.path.insert(0, str(ROOT))
            try:
                yield
            finally:
                sys.path.remove(str(ROOT))
                _set_aside.update(_take_modules(clashing))
                sys.modules.update(users)
            return
    yield
