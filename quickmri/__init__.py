"""T2-weighted images and relaxation maps from fast MRI scans. docs/python.md describes each call.

Importing this package loads no numerical library: each call loads what it needs.
"""

from quickmri._errors import QuickmriError
from quickmri._images import Reconstruction, RelaxationMaps, map_relaxation, reconstruct
from quickmri._protocols import ProtocolSummary, protocol, signal
from quickmri._runs import RunOutcome, run

__all__ = [
    "ProtocolSummary",
    "QuickmriError",
    "Reconstruction",
    "RelaxationMaps",
    "RunOutcome",
    "map_relaxation",
    "protocol",
    "reconstruct",
    "run",
    "signal",
]
