"""The locks of a run: one writer to each folder, and no cleaning of a work area while a run uses it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from infra.ownership import OWN_FOLDER
from infra.records import digest
from infra.storage import Location
from infra.storage.location import LockCheck

LOCK = ".quickmri.lock"
USERS = f"{OWN_FOLDER}/users"
"""In a work area, each OUT has a lock in this folder, which its runs hold while they use the area."""


class Locks(ExitStack):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._held: dict[Location, LockCheck] = {}

    @contextmanager
    def _file(self, file: Location, folder: Location) -> Iterator[None]:
        if (file := file.parent.resolved() / file.name) in self._held:
            yield
            return
        with file.locked(lambda: self._say(f"waiting for another run to leave {folder}")) as check:
            self._held[file] = check
            try:
                yield
            finally:
                del self._held[file]

    @contextmanager
    def writing_to(self, folder: Location) -> Iterator[None]:
        """Keep other runs from writing to a folder for a while."""
        with self._file(folder / LOCK, folder):
            yield

    def keep(self, folder: Location) -> None:
        """Keep other runs from writing to a folder until this run ends."""
        self.enter_context(self.writing_to(folder))

    def use_work_area(self, work: Location, out: Location) -> None:
        """Keep `clean` out of a work area until this run ends. Other runs may use the area meanwhile."""
        self.enter_context(self._file(work / f"{USERS}/{digest(out.url)}", work))
        with self.writing_to(work):  # A cleaning that is under way has to end first.
            pass

    @contextmanager
    def without_users(self, work: Location) -> Iterator[None]:
        """Wait until no run uses a work area, and keep it so for a while."""
        while True:
            with ExitStack() as stack:
                for user in sorted(users := (work / USERS).files()):
                    stack.enter_context(self._file(work / f"{USERS}/{user}", work))
                stack.enter_context(self.writing_to(work))
                if (work / USERS).files().keys() <= users.keys():
                    yield
                    return

    def require_held(self) -> None:
        """Raise an error if a lock has been lost, as a lease on S3 can be."""
        for check in list(self._held.values()):
            check()
