"""What a method tells the command line and the run file about itself."""

from dataclasses import dataclass
from typing import Literal

from tasks.settings import Settings
from tasks.trainer.settings import TrainSettings


@dataclass(frozen=True)
class Profile:
    trains_on: Literal["cohort", "data"]
    """The flag that names its training and test data: cohorts with full exams, or a simulated set."""
    help: str
    """The help text of its `train` command."""
    training: type[TrainSettings]
    inference: type[Settings]
    """The settings that it adds to `infer`."""
    evaluation: type[Settings] | None = None
    """The settings that it adds to `evaluate`."""
