"""What a stage hands to the runner, and what the runner remembers of each finished item."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from infra.records import digest
from infra.storage import Location
from infra.version import __version__
from tasks.cohort.scans import Cohort, Exam, Scan, files_of, redact
from tasks.quality import Judgement
from tasks.runner.engines import Engine

Job = TypeVar("Job")


@dataclass(frozen=True)
class Item(Generic[Job]):
    """One piece of work, such as one scan or one training."""

    name: str
    """It is unique within its stage, and the same from run to run."""
    job: Job
    scans: Sequence[Scan] = ()
    """The scans that the result is made from. They are known by their content, and so are their sidecars."""
    files: Mapping[Location, str] = field(default_factory=dict)
    """Further files that the result is made from, with their identities."""
    settings: str = ""
    """A digest of the user's choices. A result made with other choices is replaced only with --overwrite."""
    state: str = ""
    """A digest of whatever else the result depends on. When it changes, the item simply runs again."""
    subject: str = ""
    session: str = ""
    outputs: Sequence[str] = ()
    """The paths that it will write, so that a file in their way is refused before anything runs."""
    needs: Sequence["Item[Any]"] = ()
    """The exams that have to be preprocessed before it runs."""
    format_1_key: str = ""
    """The key under which a release with format 1 recorded this same work."""
    prepared: Sequence[Location | None] = ()
    """The runner fills this in: where each of `needs` lies, or None for one that failed."""
    doubts: Sequence[str] = ()
    """Doubts that only the whole cohort shows, such as one scan under two subjects."""

    @property
    def inputs(self) -> dict[Location, str]:
        return files_of(*self.scans) | dict(self.files)

    def judged(self, own: Judgement) -> Judgement:
        """Return the judgement that is stored: that of the item's work, with the cohort's doubts."""
        doubts = dict.fromkeys(redact(doubt, self.scans) for doubt in (*own.doubts, *self.doubts))
        return own.model_copy(update={"doubts": list(doubts)})


@dataclass(frozen=True)
class Rejection:
    """An exam or a scan that gives no item, as its file names and sidecars already show."""

    stage: str
    exam: Exam
    name: str
    reason: str
    status: Literal["failed", "skipped"] = "failed"


@dataclass(frozen=True)
class Product:
    """What the work on one item gives. The runner stores it."""

    files: Mapping[str, bytes]
    """The contents by path, in the order in which they are to be written."""
    judgement: Judgement = field(default_factory=Judgement)
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that the stage wants back from the record."""
    picture: str = ""
    """The path of the item's picture in the report."""
    exhibits: Mapping[str, str] = field(default_factory=dict)
    """Tables and pictures that get a section of the report, as titles by path."""
    optional: Collection[str] = ()
    """The paths whose loss does not justify doing the work again."""
    description: str = ""
    """What the report's methods paragraph says of the steps that this item took, besides its stage's description."""


@dataclass(frozen=True)
class Selection:
    """The part of a cohort that a run looks at."""

    cohort: Cohort
    place: Location
    """The cohort's folder or manifest."""
    whole: bool = True
    """Whether no subject was left out by its label."""
    waiting: frozenset[str] = frozenset()
    """The subjects that are left for a later run, since their files may still be arriving."""

    @property
    def name(self) -> str:
        """The name under which records know the cohort's location."""
        return digest(self.place.resolved().url)

    @property
    def link(self) -> str:
        """The name under which sidecars refer to the cohort."""
        return f"raw{digest(self.cohort.root.url)[:6]}"


@dataclass(frozen=True)
class Stage(Generic[Job]):
    """Items of one kind, with the function that does each and the folder that their files go to."""

    name: str
    group: str
    """The folder of its records. Items with the same group and name are the same work."""
    process: Callable[[Item[Job]], Product]
    engine: Engine
    root: Location
    entries: Sequence[Item[Job] | Rejection]
    what: str = "results"
    """What it makes, as messages call it."""
    selection: Selection | None = None
    """Where each item is one subject's: the cohort, whose changed scans replace their own results."""
    model: str = ""
    """The key of the model behind the results."""
    exclusive_of: Callable[[str], bool] = "".__eq__
    """Says of a group whether it may hold results of this model only."""
    overwrite: bool = False
    renew: bool = False
    """Whether to make again what an earlier release made."""
    description: str = ""
    """What the report's methods paragraph says of it."""
    shows_own_progress: bool = False

    @property
    def items(self) -> list[Item[Job]]:
        return [entry for entry in self.entries if isinstance(entry, Item)]

    def record_name(self, item_name: str) -> str:
        return f"{self.group}/{item_name}"


class Completion(BaseModel):
    """The details of a finished item's record. They hold no path of an input, since a path can name a patient."""

    stage: str
    item: str
    subject: str = ""
    session: str = ""
    cohort: str = ""
    model: str = ""
    settings: str = ""
    state: str = ""
    inputs: list[tuple[str, str, str]] = []
    """For each input, the digest of its location, its identity and its fingerprint."""
    scans: list[str] = []
    """The fingerprints of the scans among the inputs."""
    format_1_key: str | None = None
    """It is set while the record is one taken over from format 1, which knew its inputs by size and date alone."""
    version: str = __version__
    judgement: Judgement = Judgement()
    facts: dict[str, Any] = {}
    picture: str = ""
    layout: dict[str, Any] = {}
    """How the picture's slices are arranged."""
    exhibits: dict[str, str] = {}
    optional: list[str] = []
    description: str = ""
