"""Whether a bundle was trained for a scan, going by the scan's name, header and sidecars."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from infra.errors import InputError
from infra.nifti import Header
from models.physics.echoes import main_echoes
from models.physics.protocol import Protocol
from tasks.cohort.scans import Scan
from tasks.methods.mapping.card import MappingCard
from tasks.protocols.comparison import echo_times, same_timing, suffix_of, times_agree
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.settings import SHIPPED_BUNDLES
from tasks.synthesis.settings import SHORT_REPETITION_S

FIELD_OF_VIEW_TOLERANCE = 0.1
FLIP_ANGLE_TOLERANCE = 0.1
FIELD_STRENGTH_TOLERANCE = 0.2
LINE_TIME_TOLERANCE = 0.1
ECHO_POSITION_TOLERANCE = 5
"""This one is in samples of k-space. The other tolerances are shares of the bundle's value."""
DOUBTED_THICKNESS_RATIO, REFUSED_THICKNESS_RATIO = 1.3, 1.6
"""Slices may be this many times thicker or thinner than the bundle's. B0 dephases a thicker slice more."""
DOUBTED_SPACING_RATIO, REFUSED_SPACING_RATIO = 1.55, 2.05
"""Where no thickness is stated, slices may lie this many thicknesses apart, since a gap could explain that."""
FAT_HZ_PER_TESLA = 440 / 3


def way_out(protocol_name: str | None = None, simulate_flags: str = "") -> str:
    """Name the shipped bundle of a protocol, or else the commands that train a bundle."""
    if protocol_name in SHIPPED_BUNDLES and not simulate_flags:
        return f"give --model {protocol_name}"
    is_described = protocol_name in BUILT_IN_PROTOCOLS or str(protocol_name).endswith((".yaml", ".yml", ".seq"))
    source = protocol_name if is_described else "my-protocol.yaml"
    return (
        "to train a bundle for it, "
        + f"describe the sequence in {source} and " * (not is_described)
        + f"run `quickmri simulate simulated --protocol {source} --samples 5000{simulate_flags}` and "
        "`quickmri train mapping my-model --data simulated --minutes 30`, and then give --model my-model"
    )


def _is_near(values: Iterable[float], expected: Iterable[float] | float, tolerance: float) -> bool:
    return bool((np.abs(np.divide(list(values), np.asarray(expected)) - 1) <= tolerance).all())


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)


def _listed(values: Iterable[float], separator: str = ", ") -> str:
    return separator.join(f"{value:.3g}" for value in values)


def protocol_difference(other: Protocol, own: Protocol) -> str:
    """Say what keeps a bundle for `own` from mapping scans of `other`. If nothing does, the result is empty."""
    if not same_timing(other, own):
        return "other echo times"
    flips = [np.degrees([pulse.flip for pulse in each.pulses]) for each in (other, own)]
    if len(flips[0]) != len(flips[1]) or not _is_near(flips[0], flips[1], FLIP_ANGLE_TOLERANCE):
        return f"flip angles of {_listed(flips[0])} degrees, not {_listed(flips[1])}"
    if other.matrix != own.matrix:
        return f"a matrix of {other.matrix}, not {own.matrix}"
    if not _is_near(other.field_of_view, own.field_of_view, FIELD_OF_VIEW_TOLERANCE):
        return f"a field of view of {_listed(np.multiply(other.field_of_view, 1e3), ' x ')} mm"
    if _ratio(other.slice_thickness, own.slice_thickness) > REFUSED_THICKNESS_RATIO:
        return f"slices of {other.slice_thickness * 1e3:g} mm, not {own.slice_thickness * 1e3:g}"
    line_times = [[train.line_time * np.sign(train.blip or 1) for train in each.trains] for each in (other, own)]
    if not _is_near(line_times[0], line_times[1], LINE_TIME_TOLERANCE):
        return "other echo trains"
    positions = [np.array([echo.position for echo in main_echoes(each)]) for each in (other, own)]
    return "echoes at other places of k-space" * bool(np.abs(np.subtract(*positions)).max() > ECHO_POSITION_TOLERANCE)


def _refuse(scan: Scan, found: str, expected: str, advice: str = "") -> NoReturn:
    raise InputError(f"{scan.location}: {found}, and the model is for {expected}; {advice or way_out()}")


def _numbers(scan: Scan, metadata: dict[str, Any], key: str) -> np.ndarray:
    """Return the positive numbers that the sidecar gives under a key. Converters write zero for an unknown value."""
    try:
        values = np.array(metadata.get(key) or [], float).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{scan.location}: its sidecar's {key} is {metadata[key]!r}, and must be numeric") from None
    return values[values > 0]


def _require_stated_protocol(scan: Scan, metadata: dict[str, Any], protocol: Protocol) -> None:
    if metadata.get("MOLEDProtocol") is not None:
        name = str(metadata["MOLEDProtocol"]).strip().lower()
        is_built_in = name in BUILT_IN_PROTOCOLS
        if name != protocol.name.lower() and (not is_built_in or protocol_difference(load_protocol(name), protocol)):
            _refuse(scan, f"its protocol is {name!r}", repr(protocol.name), way_out(name))
    if metadata.get("MOLEDEchoTimes") is not None:
        given, expected = np.sort(_numbers(scan, metadata, "MOLEDEchoTimes")), echo_times(protocol)
        first_train = expected[: sum(echo.train == 0 for echo in main_echoes(protocol))]
        if not (times_agree(given, np.sort(expected)) or times_agree(given, first_train)):
            fitting = (
                name for name in BUILT_IN_PROTOCOLS if times_agree(given, np.sort(echo_times(load_protocol(name))))
            )
            found = f"its MOLEDEchoTimes are {metadata['MOLEDEchoTimes']}"
            _refuse(scan, found, f"{expected.round(4).tolist()} s", way_out(next(fitting, None)))


def _check_scanner(scan: Scan, metadata: dict[str, Any], card: MappingCard) -> list[str]:
    """Compare the flip angles, the field strength and the repetition time, where they are stated."""
    expected = np.degrees([pulse.flip for pulse in card.protocol.pulses if not pulse.refocusing])
    flips = _numbers(scan, metadata, "FlipAngle")[: len(expected)]
    if not _is_near(flips, expected[: len(flips)], FLIP_ANGLE_TOLERANCE):
        _refuse(scan, f"its FlipAngle is {_listed(flips)} degrees", f"pulses of {_listed(expected)}")
    simulated = card.training.scanner
    trained_tesla = abs(simulated.fat_hz) / FAT_HZ_PER_TESLA
    for tesla in _numbers(scan, metadata, "MagneticFieldStrength") if trained_tesla else ():
        if not _is_near([tesla], trained_tesla, FIELD_STRENGTH_TOLERANCE):
            advice = way_out(card.protocol.name, f" --nonidealities.fat-hz={-tesla * FAT_HZ_PER_TESLA:.0f}")
            _refuse(scan, f"its MagneticFieldStrength is {tesla:g} T", f"{trained_tesla:.2g} T", advice)
    shortest = SHORT_REPETITION_S[0] if simulated.short_repetition_share else simulated.repetition_s[0]
    return [
        f"its RepetitionTime is {seconds:g} s, and the model was trained on {shortest:g} s and more"
        for seconds in _numbers(scan, metadata, "RepetitionTime")
        if seconds < 0.75 * shortest
    ]


def _check_slices(scan: Scan, metadata: dict[str, Any], header: Header, protocol: Protocol) -> list[str]:
    expected, stated = 1e3 * protocol.slice_thickness, _numbers(scan, metadata, "SliceThickness")
    spacing = float(header.spacing[2])
    if stated.size:
        found, advice = f"its SliceThickness is {stated[0]:g} mm", way_out()
        ratio, doubted, refused = _ratio(stated[0], expected), DOUBTED_THICKNESS_RATIO, REFUSED_THICKNESS_RATIO
    else:
        found = f"its slices lie {spacing:.3g} mm apart, with no SliceThickness in its sidecar"
        advice = f"if their thickness is {expected:g} mm, state it there; otherwise, {way_out()}"
        if spacing > expected:
            ratio, doubted, refused = spacing / expected, DOUBTED_SPACING_RATIO, REFUSED_SPACING_RATIO
        else:  # Writers of a single slice often leave its third voxel size at one.
            ratio = 1.0 if header.shape[2] == 1 and np.isclose(spacing, 1) else expected / spacing
            doubted, refused = DOUBTED_THICKNESS_RATIO, REFUSED_THICKNESS_RATIO
    if ratio > refused:
        _refuse(scan, found, f"slices of {expected:g} mm", advice)
    return [f"{found}, and the model is for slices of {expected:g} mm"] if ratio > doubted else []


def _require_matrix(scan: Scan, header: Header, protocol: Protocol) -> None:
    if (header.shape[3:] or (1,)) != (len(protocol.trains),):
        fitting = [
            each.name
            for each in map(load_protocol, BUILT_IN_PROTOCOLS)
            if (len(each.trains),) == (header.shape[3:] or (1,))
        ]
        raise InputError(
            f"{scan.location}: its shape is {header.shape}, but the fourth axis counts echo trains and "
            f"{protocol.name} has {len(protocol.trains)}; store repeated shots as runs"
            + f". Protocols with as many trains: {', '.join(fitting)}"
            * bool(fitting)
        )
    if (np.sort(header.shape[:2]) < 0.95 * np.sort(protocol.matrix)).any():
        _refuse(scan, f"it has {header.shape[:2]} voxels per slice", str(protocol.matrix))


def require_fit(parts: dict[str, Scan], header: Header, card: MappingCard, protocol_is_given: bool) -> list[str]:
    """Refuse a scan that the bundle was not trained for, and return the doubts about one that it nearly was.

    Protocols can look alike in k-space, so a sidecar or --protocol has to state which one the scan is of.
    """
    scan, protocol, doubts = next(iter(parts.values())), card.protocol, []
    sidecars = [part.metadata() for part in parts.values()]
    for metadata in sidecars:
        _require_stated_protocol(scan, metadata, protocol)
        doubts += _check_scanner(scan, metadata, card)
    merged = {key: value for metadata in reversed(sidecars) for key, value in metadata.items() if value is not None}
    if not protocol_is_given and not merged.keys() & {"MOLEDProtocol", "MOLEDEchoTimes"}:
        raise InputError(f"{scan.location}: its sidecar has neither MOLEDProtocol nor MOLEDEchoTimes; give --protocol")
    _require_matrix(scan, header, protocol)
    if scan.suffix_is_stated and scan.suffix != suffix_of(protocol):
        advice = "rename it if it is one of those, or else give the model of its own protocol"
        _refuse(
            scan, f"its suffix is {scan.suffix}", f"{protocol.name} scans, which take {suffix_of(protocol)}", advice
        )
    if not header.oriented and np.allclose(header.spacing, 1):
        return [*doubts, "its header gives no voxel sizes, so its field of view could not be checked"]
    extent, expected = np.sort(header.spacing[:2] * header.shape[:2]), np.sort(protocol.field_of_view) * 1e3
    if not _is_near(extent, expected, FIELD_OF_VIEW_TOLERANCE):
        _refuse(
            scan, f"its header gives a field of view of {_listed(extent, ' x ')} mm", f"{_listed(expected, ' x ')} mm"
        )
    return doubts + _check_slices(scan, merged, header, protocol)
