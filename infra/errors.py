"""Errors that are shown to the user as one line, without a traceback."""


class InputError(Exception):
    """Something the user gave cannot be used. Trying again will not help."""


class StorageError(Exception):
    """A disk or bucket did not answer as it should. Trying again may help."""


def reason(error: BaseException) -> str:
    """One line for a status table or the terminal."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | StorageError):
        return text
    return f"{type(error).__name__}: {text[:300]}"
