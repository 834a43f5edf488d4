"""Loss curves, as a table and for TensorBoard."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from infra.storage import Location
from infra.tables import write_table

TABLE, EVENTS = "training.tsv", "tensorboard"
LOSSES = ("loss", "validation_loss")


def write_curves(out: Location, points: Sequence[dict[str, Any]]) -> None:
    """Each call writes the whole curves again: a bucket cannot be appended to."""
    write_table(out / TABLE, ["phase", "step", "seconds", *LOSSES], points)
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for point in points:
                for name in point.keys() & LOSSES:
                    writer.add_scalar(f"{point['phase']}/{name}", point[name], point["step"], point["seconds"] + 1)
        (out / f"{EVENTS}/events.out.tfevents.quickmri").write(next(Path(folder).iterdir()).read_bytes())
