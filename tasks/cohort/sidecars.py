"""What a scan's sidecars state about its acquisition."""

import math
from typing import Any, NamedTuple

from infra.errors import InputError
from tasks.cohort.scans import Scan

MIN_T2W_ECHO_TIME = 0.04
"""An echo earlier than this many seconds is weighted by proton density, and not by T2."""


class StatedSampling(NamedTuple):
    """How a scan was sampled according to its sidecars. What they do not give is None."""

    phase_axis: int | None
    slice_axis: int | None
    lines: int | None
    """The number of phase-encoding lines that were acquired."""


def _stated_axis(scan: Scan, metadata: dict[str, Any], key: str) -> int | None:
    if (value := metadata.get(key)) is None:
        return None
    if (letter := str(value).strip().lower().rstrip("-")) not in ("i", "j", "k"):
        raise InputError(f"{scan.location}: its sidecar's {key} is {value!r}, and must be i, j or k")
    return "ijk".index(letter)


def stated_sampling(scan: Scan) -> StatedSampling:
    """Read the phase axis, the slice axis and the number of lines from a scan's sidecars."""
    metadata = scan.metadata()
    key = "PhaseEncodingDirection" if "PhaseEncodingDirection" in metadata else "PhaseEncodingAxis"
    lines = metadata.get("AcquisitionMatrixPE")
    if lines is not None and not (str(lines).strip().removesuffix(".0").isdecimal() and float(lines) > 0):
        raise InputError(f"{scan.location}: its sidecar's AcquisitionMatrixPE is {lines!r}, and must be a count")
    phase_axis, slice_axis = (_stated_axis(scan, metadata, name) for name in (key, "SliceEncodingDirection"))
    return StatedSampling(phase_axis, slice_axis, lines and int(float(lines)))


def stated_echo_times(scan: Scan) -> list[float]:
    """Return the echo times in seconds that a scan's sidecars state: none, one, or one for each volume of the file."""
    stated = scan.metadata().get("EchoTime", [])
    try:
        times = [float(time) for time in (stated if isinstance(stated, list) else [stated])]
    except (TypeError, ValueError):
        return []
    # BIDS asks for seconds, but no echo comes after two, so larger numbers are milliseconds.
    return [time / 1000 if time > 2 else time for time in times] if all(0 < time < math.inf for time in times) else []


def stated_echo_time(scan: Scan) -> float | None:
    """Return the scan's echo time in seconds, or None if its sidecars do not give exactly one."""
    return times[0] if len(times := stated_echo_times(scan)) == 1 else None


def require_t2_weighting(scan: Scan) -> None:
    """Refuse a scan that is named as a T2w, while its echo time shows that it is not one."""
    if (seconds := stated_echo_time(scan)) and seconds < MIN_T2W_ECHO_TIME:
        raise InputError(
            f"{scan.location}: its EchoTime of {seconds * 1e3:g} ms is too short for a T2w, so it may be the "
            "proton-density echo of a dual-echo scan; give the later echo as the T2w, and name this one PDw"
        )
