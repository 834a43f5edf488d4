"""Settings of the simulation. A range is [low, high]; one number fixes the value."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from tasks.protocols.names import ProtocolSource
from tasks.settings import Place, Settings
from tasks.synthesis.settings import SampleSettings


class _Sources(Settings):
    protocol: ProtocolSource
    """A built-in name, a YAML file or a Pulseq .seq file."""
    samples: Annotated[int, Field(ge=1, le=10_000_000)]
    """How many slices to simulate. Raising it adds only the new ones."""
    templates: Place | None = None
    """A cohort to take anatomy from."""
    label_maps: Place | None = None
    """A folder of whole-head label maps at 1 mm with FreeSurfer's numbers, to paint further anatomy from."""
    echo_times_ms: tuple[PositiveFloat, PositiveFloat] | None = None
    """Of the PDw and T2w templates, where no sidecar gives them. IXI's file names imply 8 and 100."""
    heads: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many built-in heads to add. Default: 8 without templates or label maps, and none with."""


class SimulateSettings(SampleSettings, _Sources):
    overwrite: bool = False
    """Replace a set that was made here with other settings or templates, once the new one is complete."""
