"""Settings of the training."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tasks.settings import BundleSource, Settings

DEFAULT_MINUTES = 10.0
BUDGETS = ("steps", "minutes", "epochs")


class TrainSettings(Settings):
    PAPER: ClassVar[dict[str, Any]] = {}

    steps: PositiveInt | None = None
    """Train for this many steps."""
    minutes: PositiveFloat | None = None
    """Train for this long, counted across resumes. Default: 10."""
    epochs: PositiveFloat | None = None
    """Train on this many times as many examples as the data has slices."""
    preset: Literal["paper"] | None = None
    """Take the paper's network and procedure for whatever you do not set."""
    start_from: BundleSource | None = None
    """Fine-tune this bundle. It decides the network."""
    seed: NonNegativeInt = 0
    """Decides the starting weights and the batches. With --steps and the same workers, runs on one kind of CPU repeat.
    Runs on GPUs do not, since some CUDA kernels add in no fixed order."""
    batch: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of examples that each worker takes in a step."""
    optimiser: Literal["muon", "adam"] = "muon"
    """Both papers use Adam."""
    learning_rate: PositiveFloat = 4e-3
    """The learning rate at the peak of its schedule."""
    schedule: Literal["decay", "step", "constant"] = "decay"
    """'decay' warms up and falls to zero; 'step' divides by ten halfway."""
    overwrite: bool = False
    """Replace a model that was trained here with other settings or data."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("preset") != "paper":
            return given
        has_budget = any(given.get(name) for name in BUDGETS)
        return {name: value for name, value in cls.PAPER.items() if not (has_budget and name in BUDGETS)} | given

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(given := [name for name in BUDGETS if getattr(self, name)]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self


PAPER_OPTIMISER = {"optimiser": "adam", "learning_rate": 1e-4}
