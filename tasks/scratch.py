"""The folders in which trainings keep their checkpoints until the model is stored."""

import re

from infra.ownership import OwnedFolder
from infra.storage import Location
from tasks.trainer.scratch import SCRATCH_FILES

TRAINING_SCRATCH = re.compile(r"training/[0-9a-f]{16}/(" + "|".join(map(re.escape, SCRATCH_FILES)) + ")")
"""The paths in a work area that the trainer writes. Nothing else under `training/` is ever deleted."""


def clear_scratch(work: Location, folder: str) -> None:
    OwnedFolder(work).delete_scratch((f"{folder}/{path}" for path in (work / folder).files()), TRAINING_SCRATCH)
