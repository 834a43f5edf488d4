"""What every method offers the stages. A method states its inputs, model, outputs, figures and pictures here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from tasks.anatomy.wording import describe_preprocessing
from tasks.cohort.scans import Exam
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle, CardT
from tasks.quality import Judgement
from tasks.runner.items import Item, Rejection

if TYPE_CHECKING:
    from torch import nn

    from tasks.anatomy.prepared import PreparedExam
    from tasks.trainer.phase import Task

Data = TypeVar("Data")
"""What a method is trained and scored on: `FullExams` or a `SimulatedSet`, as its profile says."""
Entries = Sequence[Item[Any] | Rejection]
ScoreRows = list[dict[str, Any]]


@dataclass(frozen=True)
class Result:
    """What a model makes of one scan."""

    images: Mapping[str, ResultImage]
    """The images by the ending of their names, such as `desc-recon_T2w`."""
    judgement: Judgement
    draw: Callable[[], bytes]
    """Draws the JPEG picture for the report."""


@dataclass(frozen=True)
class Scores:
    """How a model did on one test case."""

    rows: ScoreRows
    picture: bytes
    judgement: Judgement = field(default_factory=Judgement)


@dataclass(frozen=True)
class Fold(Generic[Data]):
    """One training of a cross-validation, with the data that it is then scored on."""

    name: str
    training: Data
    settings: Any
    test: Data
    labels: Mapping[str, Any]
    """Columns that its rows of scores gain."""


class Method(ABC, Generic[CardT, Data]):
    """Listing items must not import torch: a run with nothing to do should not wait for that."""

    card_type: type[CardT]
    table_titles: ClassVar[dict[str, str]]
    """The tables that an evaluation writes, as titles by file name. The headline table comes first."""

    @abstractmethod
    def build_model(self, card: CardT) -> "nn.Module":
        """Return the untrained network that a card describes."""

    @abstractmethod
    def describe(self, card: CardT) -> str:
        """Return what the report's methods paragraph says of a model."""

    @abstractmethod
    def result_endings(self, card: CardT) -> list[str]:
        """Return the endings of the images that `apply` gives, with the main result first."""

    @abstractmethod
    def find_scans(self, exams: Sequence[Exam], bundle: Bundle[CardT], options: Any) -> Entries:
        """Return an item for each scan that the model takes. `options` are the settings of `infer`."""

    @abstractmethod
    def apply(self, bundle: Bundle[CardT], job: Any, prepared: Sequence["PreparedExam"]) -> Result:
        """Return the result of one item's job, given the exams that the item needs. A wrong input raises an error."""

    @abstractmethod
    def training_inputs(self, data: Data) -> Entries:
        """Return one item that lists the scans, files and needs of a training, beside any rejected scans."""

    @abstractmethod
    def plan_training(
        self, data: Data, settings: Any, item: Item[Any], start: Bundle[CardT] | None
    ) -> tuple[CardT, "Task"]:
        """Return the card and the task of a training, once the item's needs are prepared. `start` is fine-tuned."""

    @abstractmethod
    def folds(self, data: Data, settings: Any, options: Any) -> list[Fold[Data]]:
        """Return the trainings of a cross-validation by subject. `options` are the settings of `evaluate`."""

    @abstractmethod
    def test_cases(self, data: Data, bundle: Bundle[CardT], options: Any) -> Entries:
        """Return an item for each case that the model is to be scored on."""

    @abstractmethod
    def score(self, bundle: Bundle[CardT], job: Any, prepared: Sequence["PreparedExam"]) -> Scores:
        """Score the model and its baseline on one test case."""

    @abstractmethod
    def tables(self, rows: ScoreRows) -> dict[str, ScoreRows]:
        """Return the tables by file name, from the rows of all cases. Each row has gained a `model` column."""


def opened(prepared: Sequence[Location | None]) -> list["PreparedExam"]:
    """Open those of an item's exams that were prepared."""
    from tasks.anatomy.prepared import PreparedExam

    return [PreparedExam.open(location) for location in prepared if location]


def describe_exams(exams: Sequence["PreparedExam"]) -> str:
    """Return what the report's methods paragraph says of the steps that an item's exams went through."""
    return " ".join(dict.fromkeys(map(describe_preprocessing, exams)))


def held_out_groups(subjects: set[str], count: int | None) -> dict[str, list[str]]:
    """Deal the subjects out to `count` folds, or to one fold each, and return them by the fold's name."""
    if len(subjects) < (least := max(2, count or 0)):
        raise InputError(f"cross-validation needs at least {least} subjects, and {len(subjects)} are usable")
    if count is None:
        return {subject: [subject] for subject in sorted(subjects)}
    return {f"{number + 1}of{count}": sorted(subjects, key=digest)[number::count] for number in range(count)}
