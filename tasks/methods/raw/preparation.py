"""A full raw scan as a need of a training. Listing it loads no heavy library."""

from typing import TYPE_CHECKING

from tasks.anatomy.requests import Preparation

if TYPE_CHECKING:
    import numpy as np

    from tasks.anatomy.prepared import ExamDescription


class RawPreparation(Preparation):
    """The preprocessing of a full raw scan for training."""

    def carry_out(self) -> tuple["ExamDescription", dict[str, "np.ndarray"]]:
        from tasks.methods.raw.strips import prepared_for_training

        return prepared_for_training(self)
