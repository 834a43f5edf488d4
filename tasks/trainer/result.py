"""What a finished training run leaves in its scratch folder. This module imports no torch."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from infra.storage import Location
from tasks.trainer.curves import CurvePoint, curve_files
from tasks.trainer.scratch import PICTURE, RESULT, WEIGHTS


class TrainingSummary(BaseModel):
    """How a training run went."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    steps: int
    kept_step: int
    """The step whose weights were kept. It is zero if those are the starting weights."""
    workers: int
    seconds: float
    starting_loss: float
    kept_loss: float
    """Both losses are on the validation batches, or on the first training batches if nothing was held out."""
    scores: dict[str, float]
    """The scores on the validation data. That data chose the weights, so these are no test scores."""
    doubts: list[str]
    """What whoever uses the model should be told."""


@dataclass(frozen=True)
class TrainingResult:
    weights: bytes
    """The model's state as a safetensors file."""
    summary: TrainingSummary
    history: list[CurvePoint]
    picture: bytes

    def files(self) -> dict[str, bytes]:
        """Return the loss curves and the picture, by their paths beside the bundle."""
        return curve_files(self.history) | {PICTURE: self.picture}


def write_result(scratch: Location, result: TrainingResult) -> None:
    """Write the result, with the record that says that it is complete last."""
    for path, content in {WEIGHTS: result.weights, **result.files()}.items():
        (scratch / path).write(content)
    history = [point.model_dump() for point in result.history]
    (scratch / RESULT).write_json({"summary": result.summary.model_dump(), "history": history})


def is_finished(scratch: Location) -> bool:
    return all((scratch / path).exists() for path in (RESULT, WEIGHTS, PICTURE))


def read_result(scratch: Location) -> TrainingResult:
    record = (scratch / RESULT).read_json()
    return TrainingResult(
        weights=(scratch / WEIGHTS).read(),
        summary=TrainingSummary.model_validate(record["summary"]),
        history=[CurvePoint.model_validate(point) for point in record["history"]],
        picture=(scratch / PICTURE).read(),
    )
