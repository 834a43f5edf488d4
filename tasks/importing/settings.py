"""Settings of an import."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from tasks.protocols.names import ProtocolSource
from tasks.settings import Settings, Several

_LABEL = Field(pattern=r"^[A-Za-z0-9]+$")


class ImportSettings(Settings):
    protocol: ProtocolSource | None = None
    """Of a MOLED scan: a built-in name, a YAML file or a Pulseq .seq file."""
    subject: Annotated[str, BeforeValidator(lambda label: str(label).removeprefix("sub-")), _LABEL] | None = None
    """Letters and digits."""
    session: Annotated[str, BeforeValidator(lambda label: str(label).removeprefix("ses-")), _LABEL] | None = None
    """Letters and digits."""
    run: PositiveInt | None = None
    """The number of a repeated shot."""
    orientation: Annotated[str, Field(pattern=r"^[RLAPSIrlapsi]{3}$")] | None = None
    """Where readout, phase and slice index rise towards, such as RAS. Without it, images claim no orientation."""
    slice_spacing_mm: PositiveFloat | None = None
    """Default: the protocol's slice thickness."""
    trains: Several[PositiveInt] = []
    """Which of the file's echo trains are the protocol's, from 1. Default: the first."""
    side: PositiveInt | None = None
    """Voxels along each side of a .Charles image. Default: the only size that shows the echoes."""
    variable: str | None = None
    """The MATLAB variable with k-space. Default: ksp, kspace, or the only complex one."""
    axes: Annotated[str, Field(pattern=r"^[rpcst]{2,5}$")] | None = None
    """Its axes in order: r readout, p phase, c coil, s slice, t train. Default: what their sizes show."""
    oversampling: PositiveInt = 1
    """Of its readout."""
    overwrite: bool = False
    """Replace this scan in the cohort."""
    dry_run: bool = False
    """Say what would be imported, and change nothing."""

    def train_indices(self, count: int) -> list[int]:
        """From zero, for a protocol of `count` trains."""
        return [number - 1 for number in self.trains] or list(range(count))
