"""The XML header of an ISMRMRD file. It can name the patient, so only the values listed here are ever taken from it."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from infra.errors import InputError

MAX_XML_BYTES = 2**24
TRAJECTORIES = ("cartesian", "epi", "radial", "goldenangle", "spiral", "other")
CALIBRATION_MODES = ("embedded", "interleaved", "separate", "external", "other")
_SEQUENCE_VALUES = {
    "MagneticFieldStrength": ("acquisitionSystemInformation/systemFieldStrength_T", 1.0),
    "RepetitionTime": ("sequenceParameters/TR", 1e-3),
    "EchoTime": ("sequenceParameters/TE", 1e-3),
    "FlipAngle": ("sequenceParameters/flipAngle_deg", 1.0),
}
"""For each BIDS key, its place in the header and the factor to BIDS units. The header's times are in ms."""


@dataclass(frozen=True)
class Space:
    """A grid along readout, phase encoding and slice, as the header states it. Nothing here is checked yet."""

    matrix: tuple[float, ...]
    """Philips' converter can write fractions."""
    field_of_view_mm: tuple[float, ...]


@dataclass(frozen=True)
class Encoding:
    encoded: Space
    recon: Space
    trajectory: str = "cartesian"
    centre_line: int | None = None
    """The value of the counter `kspace_encode_step_1` at k = 0."""
    slices: int | None = None
    calibration_mode: str = ""


@dataclass(frozen=True)
class MrdHeader:
    encodings: tuple[Encoding, ...]
    """An acquisition's `encoding_space_ref` is an index into these."""
    sequence: dict[str, float]
    """The field strength, repetition time, echo time and flip angle that are stated, under their BIDS keys."""
    is_adjustment: bool = False
    """Whether the protocol is one of Siemens' coil adjustments."""


def _text(element: Element, path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{name}" for name in path.split("/"))) or "").strip()


def _number(element: Element, path: str) -> float | None:
    if not (text := _text(element, path)):
        return None
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"its header is impossible: {path} is not a number")


def _space(encoding: Element, name: str) -> Space:
    matrix, extent = (
        tuple(_number(encoding, f"{name}/{part}/{axis}") or 0.0 for axis in "xyz")
        for part in ("matrixSize", "fieldOfView_mm")
    )
    return Space(matrix, extent)


def _encoding(element: Element) -> Encoding:
    trajectory, mode = _text(element, "trajectory").lower(), _text(element, "parallelImaging/calibrationMode").lower()
    centre = _number(element, "encodingLimits/kspace_encoding_step_1/center")
    last_slice = _number(element, "encodingLimits/slice/maximum")
    return Encoding(
        encoded=_space(element, "encodedSpace"),
        recon=_space(element, "reconSpace"),
        trajectory=trajectory if trajectory in TRAJECTORIES else "other",
        centre_line=None if centre is None else round(centre),
        slices=None if last_slice is None else round(last_slice) + 1,
        calibration_mode=mode if mode in CALIBRATION_MODES else "",
    )


def parse_header(xml: bytes) -> MrdHeader:
    """Return the values of a header. An error quotes none of its text, and the caller adds the file's name."""
    if len(xml) > MAX_XML_BYTES:
        raise InputError(f"its header is larger than the limit of {MAX_XML_BYTES // 2**20} MB")
    try:
        root = ElementTree.fromstring(xml.rstrip(b"\0").decode(errors="replace").strip())
    except ElementTree.ParseError:
        raise InputError("its header is not valid XML") from None
    if not (encodings := tuple(map(_encoding, root.findall("{*}encoding")))):
        raise InputError("its header is impossible: it describes no encoding")
    stated = {key: (_number(root, path) or 0) * factor for key, (path, factor) in _SEQUENCE_VALUES.items()}
    is_adjustment = _text(root, "measurementInformation/protocolName").startswith(("AdjCoil", "AdjQuietCoil"))
    return MrdHeader(encodings, {key: round(value, 9) for key, value in stated.items() if value > 0}, is_adjustment)


def _element(name: str, content: object) -> str:
    """Write nested dictionaries as XML, leaving out what is None or empty."""
    if isinstance(content, dict):
        content = "".join(_element(key, value) for key, value in content.items())
    return "" if content in (None, "") else f"<{name}>{content}</{name}>"


def header_xml(encoding: Encoding, sequence: dict[str, float]) -> bytes:
    """Return a header that states these values and nothing else."""

    def space(grid: Space) -> dict[str, object]:
        return {
            "matrixSize": dict(zip("xyz", map(round, grid.matrix), strict=True)),
            "fieldOfView_mm": dict(zip("xyz", grid.field_of_view_mm, strict=True)),
        }

    def limit(count: float | None, centre: int | None) -> dict[str, int] | None:
        return {"minimum": 0, "maximum": round(count) - 1, "center": centre} if count and centre is not None else None

    stated: dict[str, dict[str, float]] = {"acquisitionSystemInformation": {}, "sequenceParameters": {}}
    for key, (path, factor) in _SEQUENCE_VALUES.items():
        if key in sequence:
            stated[path.split("/")[0]][path.split("/")[1]] = round(sequence[key] / factor, 6)
    factors = {"kspace_encoding_step_1": 1, "kspace_encoding_step_2": 1}
    mode = encoding.calibration_mode
    body = {
        "acquisitionSystemInformation": stated["acquisitionSystemInformation"],
        "experimentalConditions": {
            "H1resonanceFrequency_Hz": round(42.577e6 * sequence.get("MagneticFieldStrength", 0))
        },
        "encoding": {
            "encodedSpace": space(encoding.encoded),
            "reconSpace": space(encoding.recon),
            "encodingLimits": {
                "kspace_encoding_step_1": limit(encoding.encoded.matrix[1], encoding.centre_line),
                "slice": limit(encoding.slices, 0),
            },
            "trajectory": encoding.trajectory,
            "parallelImaging": {"accelerationFactor": factors, "calibrationMode": mode} if mode else None,
        },
        "sequenceParameters": stated["sequenceParameters"],
    }
    content = "".join(_element(name, value) for name, value in body.items())
    return (
        f'<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{content}</ismrmrdHeader>'.encode()
    )
