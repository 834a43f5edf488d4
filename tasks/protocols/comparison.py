"""Whether two protocols give the same echoes."""

import numpy as np

from models.physics.echoes import main_echoes, varying_decays
from models.physics.protocol import Protocol

ECHO_TIME_TOLERANCE = 1e-3
"""Two echo times count as the same if they are at most this many seconds apart."""


def _timing(protocol: Protocol) -> np.ndarray:
    return np.array([(echo.echo_time, abs(echo.dephasing_time)) for echo in main_echoes(protocol)])


def echo_times(protocol: Protocol) -> np.ndarray:
    """Return the echo times of the main echoes in seconds, by train and then in rising order."""
    return _timing(protocol)[:, 0]


def times_agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether two arrays hold the same times, within `ECHO_TIME_TOLERANCE`."""
    return first.shape == second.shape and bool(np.abs(first - second).max() <= ECHO_TIME_TOLERANCE)


def same_timing(first: Protocol, second: Protocol) -> bool:
    """Say whether T2 and T2* weight the main echoes of two protocols alike."""
    return times_agree(_timing(first), _timing(second))


def echo_time_error(first: Protocol, second: Protocol) -> float:
    """Return the largest difference in seconds between the main echoes of two protocols, which may be infinite."""
    ours, theirs = ({(e.train, e.pulse): e.echo_time for e in main_echoes(each)} for each in (first, second))
    return max((abs(ours[key] - theirs[key]) for key in ours), default=0) if ours.keys() == theirs.keys() else np.inf


def suffix_of(protocol: Protocol) -> str:
    """Return the BIDS suffix that scans of this protocol take."""
    return "T2w" if "t2" in varying_decays(protocol) else "T2starw"
