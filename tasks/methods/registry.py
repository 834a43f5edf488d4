"""The methods that quickmri has. Each is a folder beside this file, which is imported only when it is needed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tasks.methods.method import Method
    from tasks.methods.profile import Profile

NAMES = ("recon", "mapping", "raw")


def profile_of(name: str) -> "Profile":
    """Return what the command line and the run file know of a method. It loads no heavy library."""
    profile: Profile = import_module(f"tasks.methods.{name}.settings").PROFILE
    return profile


def method_named(name: str) -> "Method[Any, Any]":
    method: Method[Any, Any] = import_module(f"tasks.methods.{name}.method").METHOD
    return method
