"""Errors that are shown to the user as one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Something the user gave cannot be used. Trying again will not help."""


class StorageError(Exception):
    """A disk or bucket did not answer as it should. Trying again may help."""


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put a file's name before any `InputError` of code that knows only the file's content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def reason(error: BaseException) -> str:
    """One line for a status table or the terminal."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | StorageError):
        return text
    return f"{type(error).__name__}: {text[:300]}"
