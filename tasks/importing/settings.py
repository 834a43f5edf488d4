"""Settings of an import."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from tasks.protocols.names import ProtocolSource
from tasks.settings import Place, Settings, Several

_LABEL = Field(pattern=r"^[A-Za-z0-9]+$")


class ImportSettings(Settings):
    protocol: ProtocolSource | None = None
    """Of a MOLED scan: a built-in name, a YAML file or a Pulseq .seq file."""
    subject: Annotated[str, BeforeValidator(lambda label: str(label).removeprefix("sub-")), _LABEL] | None = None
    """Letters and digits. Without it, each patient of a DICOM folder gets a pseudonym."""
    session: Annotated[str, BeforeValidator(lambda label: str(label).removeprefix("ses-")), _LABEL] | None = None
    """Letters and digits."""
    run: PositiveInt | None = None
    """The number of a repeated shot."""
    pseudonyms: Place | None = None
    """The private table of who is who. Default: COHORT-pseudonyms.tsv, or for a bucket a file in your home folder."""
    t1w: Several[str] = []
    """The number or the description of the DICOM series that is the T1w."""
    t2w: Several[str] = []
    """Likewise for the fully sampled T2w."""
    fast: Several[str] = []
    """Likewise for the under-sampled T2w."""
    moled: Several[str] = []
    """Likewise for the magnitude of a MOLED scan."""
    orientation: Annotated[str, Field(pattern=r"^[RLAPSIrlapsi]{3}$")] | None = None
    """Where readout, phase and slice index rise towards, such as RAS. Without it, images claim no orientation."""
    slice_spacing_mm: PositiveFloat | None = None
    """Default: the protocol's slice thickness."""
    voxel_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Of a BART or fastMRI file: the voxel sizes along readout, phase encoding and slices."""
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
    repetition: PositiveInt = 1
    """Which repetition of a raw Pulseq scan is imported."""
    overwrite: bool = False
    """Replace this scan in the cohort."""
    dry_run: bool = False
    """Say what would be imported, and change nothing."""

    def train_indices(self, count: int) -> list[int]:
        """From zero, for a protocol of `count` trains."""
        return [number - 1 for number in self.trains] or list(range(count))
