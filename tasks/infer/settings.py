"""Settings of the inference."""

from tasks.protocols.names import ProtocolSource
from tasks.settings import Settings, Several


class InferSettings(Settings):
    retrospective: bool = False
    """Under-sample each full T2w and reconstruct that, to try a model without fast scans."""
    overwrite: bool = False
    """Remove another model's results of this kind from OUT."""
    allow_missing_t1: bool = False
    """Reconstruct from the fast scan alone where there is no T1w."""
    protocol: ProtocolSource | None = None
    """The protocol of MOLED scans whose sidecars name none."""
    prefer: Several[str] = []
    """Entities, such as acq-mprage or run-2, that choose among several scans of one kind."""
