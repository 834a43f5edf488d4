"""Loss curves, as a table and for TensorBoard."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from infra.tables import table_bytes
from tasks.trainer.scratch import EVENTS, TABLE


class CurvePoint(BaseModel):
    phase: str
    step: int
    seconds: float
    loss: float
    """The mean training loss since the point before."""
    validation_loss: float | None = None


def curve_files(history: Sequence[CurvePoint]) -> dict[str, bytes]:
    """Return the whole curves as files, by their relative paths. A bucket cannot be appended to."""
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for point in history:
                for name, loss in point.model_dump(include={"loss", "validation_loss"}, exclude_none=True).items():
                    # A wall time of zero would be replaced by the present time.
                    writer.add_scalar(f"{point.phase}/{name}", loss, point.step, walltime=point.seconds + 1)
        events = next(Path(folder).iterdir()).read_bytes()
    rows = [point.model_dump(exclude_none=True) for point in history]
    return {TABLE: table_bytes(list(CurvePoint.model_fields), rows), EVENTS: events}
