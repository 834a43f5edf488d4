"""The one error that the Python calls raise."""

from collections.abc import Iterator
from contextlib import contextmanager

from quickmri._packages import own_packages


class QuickmriError(Exception):
    """An input cannot be used, or its storage does not answer. The message names the input and the cause."""


@contextmanager
def public_call() -> Iterator[None]:
    """Run the body of a documented call: with quickmri's own packages, and with its errors as `QuickmriError`."""
    with own_packages():
        from pydantic import ValidationError

        from infra.errors import InputError, StorageError, reason
        from tasks.settings import explain

        try:
            yield
        except (InputError, StorageError) as error:
            raise QuickmriError(reason(error)) from None
        except ValidationError as error:
            raise QuickmriError(explain(error)) from None
