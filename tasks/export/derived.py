"""One result as classic MR files. Each is built from a list of attributes, since a copied header would be stale."""

import hashlib
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage
from pydicom.valuerep import DSfloat

from infra.dicom.headers import Frame, parse, unchecked
from infra.dicom.series import Series
from infra.errors import InputError
from infra.version import __version__
from tasks.cohort.volumes import Volume, foreground
from tasks.export.sources import TO_LPS


class Kind(NamedTuple):
    title: str
    image_type: str
    window: tuple[float, float] | None = None
    """The values that are shown as black and as white. By default they follow the image."""


KINDS = {
    "T2w": Kind("T2w", "OTHER"),
    "T2map": Kind("T2 map", "T2 MAP", (0, 200)),
    "T2starmap": Kind("T2* map", "T2 STAR MAP", (0, 120)),
    "M0map": Kind("M0 map", "DENSITY MAP"),
    "fieldmap": Kind("B0 map", "FIELD MAP", (-100, 100)),
    "TB1map": Kind("B1 map", "OTHER"),
}
"""The results that can be exported, by BIDS suffix."""
_UNITS = {"ms": "millisecond", "Hz": "Hertz", "%": "percent", "1": "no units"}
"""The meanings of units, by their UCUM codes."""
_REQUIRED = """
    PatientName PatientID PatientBirthDate PatientSex StudyInstanceUID StudyDate StudyTime StudyID AccessionNumber
    ReferringPhysicianName PatientPosition PositionReferenceIndicator MRAcquisitionType
"""
_OPTIONAL = """
    IssuerOfPatientID PatientAge StudyDescription FrameOfReferenceUID MagneticFieldStrength TimezoneOffsetFromUTC
"""
"""These are copied from the source. The required ones are written even if they are empty."""
FIRST_SERIES_NUMBER = 90000
LARGEST_STORED = 2**15 - 1
ROUNDING_MM = 0.1
"""A converter takes the slice spacing from rounded positions, so its last slice can be off by a part of this."""


@dataclass(frozen=True)
class ResultVolume:
    suffix: str
    volume: Volume
    sidecar: Mapping[str, Any]
    model: str


def _uid(*parts: object) -> str:
    """Return a UID that changes whenever one of the parts does. The root 2.25 takes any 128-bit number."""
    content = b"\0".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
    return f"2.25.{int.from_bytes(hashlib.sha256(content).digest()[:16])}"


def _decimals(*values: float) -> list[DSfloat]:
    """A decimal string has at most 16 characters."""
    return [DSfloat(round(float(value), 10), auto_format=True) for value in values]


def _dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def _code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _quantised(result: ResultVolume, values: np.ndarray) -> tuple[np.ndarray, float, str]:
    """Return 16-bit pixels, the value of one step, and its unit.

    A viewer may ignore the rescaling of a classic MR image, so times are stored as whole milliseconds.
    """
    if (unit := result.sidecar.get("Units")) == "s":
        return (1000 * values).round().clip(0, LARGEST_STORED).astype("<u2"), 1.0, "ms"
    peak = float(np.abs(values).max())
    step = 1.0 if not peak or 500 <= peak <= LARGEST_STORED else 10.0 ** math.ceil(math.log10(peak / LARGEST_STORED))
    pixels = (values / step).round().astype("<i2" if values.min() < 0 else "<u2")
    return pixels, step, {"Hz": "Hz", "percent": "%", "%": "%"}.get(str(unit), "1")


def _wording(result: ResultVolume, unit: str) -> dict[str, str]:
    doubts, is_retrospective = result.sidecar.get("Doubts", []), result.sidecar.get("Retrospective")
    title = KINDS[result.suffix].title + f" ({unit})" * (unit != "1")
    marks = " retrospective" * bool(is_retrospective) + " DOUBT" * bool(doubts)
    sentences = [f"For research, not for diagnosis. {title} estimated by the model {result.model} of quickmri."]
    if is_retrospective is not None:
        sentences.append(
            "The scan was fully sampled, and under-sampled retrospectively."
            if is_retrospective
            else "The scan was under-sampled when it was acquired."
        )
    return {
        "SeriesDescription": f"Research, not for diagnosis: {title}{marks}",
        "DerivationDescription": " ".join(sentences),
        "ImageComments": " ".join([*sentences, *(f"Doubt: {doubt}." for doubt in doubts)])[:5000],
    }


def _pixel_attributes(result: ResultVolume, pixels: np.ndarray, step: float, unit: str) -> dict[str, Any]:
    is_signed = pixels.dtype.kind == "i"
    low, high = KINDS[result.suffix].window or (
        0,
        step * np.percentile(pixels[foreground(pixels)] if pixels.any() else 1, 99.5),
    )
    mapping = _dataset(
        LUTExplanation=KINDS[result.suffix].title,
        LUTLabel=result.suffix.upper(),
        MeasurementUnitsCodeSequence=_code(unit, "UCUM", _UNITS[unit]),
        RealWorldValueIntercept=0.0,
        RealWorldValueSlope=step,
    )
    for keyword, value in (("First", -LARGEST_STORED * is_signed), ("Last", LARGEST_STORED)):
        mapping.add_new(f"RealWorldValue{keyword}ValueMapped", "SS" if is_signed else "US", value)
    rescale = {"RescaleIntercept": "0", "RescaleSlope": _decimals(step), "RescaleType": "US" if unit == "1" else unit}
    return (rescale if step != 1 else {}) | {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Columns": pixels.shape[0],
        "Rows": pixels.shape[1],
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(is_signed),
        "WindowCenter": _decimals((low + high) / 2),
        "WindowWidth": _decimals(high - low),
        **({"VOILUTFunction": "LINEAR_EXACT"} if high - low < 100 else {}),  # The default function counts whole steps.
        "RealWorldValueMappingSequence": [mapping],
    }


def _identity(source: Series) -> dict[str, Any]:
    header = parse(source.first.file.read())
    copied = {key: str(header.get(key) or "") for key in (*_REQUIRED.split(), *_OPTIONAL.split())}
    if not copied["FrameOfReferenceUID"]:
        copied["FrameOfReferenceUID"] = _uid(source.key, "frame of reference")
    return {key: value for key, value in copied.items() if value or key in _REQUIRED.split()}


def _acquisition(result: ResultVolume, source: Series) -> dict[str, Any]:
    """The MR module requires these. Only a weighted image has the timings of its source."""
    frame = source.volumes[max(source.volumes)][0]
    times = {"RepetitionTime": frame.number("RepetitionTime"), "EchoTime": frame.contrast.echo_ms}
    stated = {key: _decimals(time) if time and result.suffix == "T2w" else "" for key, time in times.items()}
    return stated | {"ScanningSequence": "RM", "SequenceVariant": "NONE", "ScanOptions": "", "EchoTrainLength": ""}


def _reference(frame: Frame) -> Dataset:
    return _dataset(
        ReferencedSOPClassUID=frame.text("SOPClassUID"),
        ReferencedSOPInstanceUID=frame.text("SOPInstanceUID"),
        PurposeOfReferenceCodeSequence=_code("121322", "DCM", "Source image for image processing operation"),
        **({"ReferencedFrameNumber": frame.index} if frame.index else {}),
    )


def _planes(volume: Volume, source: Series) -> list[dict[str, Any]]:
    """Return where each slice lies. On the grid of its source, it takes the position of its source slice."""
    affine, count = TO_LPS @ volume.affine, volume.voxels.shape[2]
    frames: Sequence[Frame] = source.slices if len(source.slices) == count else [source.first] * count
    order = [frame.index or frame.number("InstanceNumber") for frame in frames]
    positions, pixel_mm, planes = affine[:3, 3] + np.outer(range(count), affine[:3, 2]), volume.spacing[:2], []
    stated = np.array([frame.position for frame in frames])
    if source.first.shape == volume.voxels.shape[:2] and np.allclose(positions, stated, atol=ROUNDING_MM):
        # An enhanced file's rounded positions would add up to an error once each frame is a file of its own.
        positions, pixel_mm = positions if source.first.index else stated, source.first.pixel_mm
    for index, (frame, position) in enumerate(zip(frames, positions, strict=True)):
        planes.append(
            {
                "InstanceNumber": index + 1 if order[0] <= order[-1] else count - index,
                "ImagePositionPatient": _decimals(*position),
                "ImageOrientationPatient": _decimals(*frame.values("ImageOrientationPatient")),
                "PixelSpacing": _decimals(*pixel_mm[::-1]),
                "SliceThickness": _decimals(frame.number("SliceThickness") or volume.spacing[2]),
                "SpacingBetweenSlices": _decimals(round(volume.spacing[2], 5)),
                "SliceLocation": _decimals(round(position @ frame.directions[2], 4)),
                "SourceImageSequence": [_reference(frame)],
            }
        )
    return planes


def _encoded(dataset: Dataset) -> bytes:
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def derived_files(result: ResultVolume, source: Series) -> dict[str, bytes]:
    """Return the files of a new series in the study of `source`, by name, with its pixel order and orientation."""
    axes = np.eye(4)
    axes[:3, :3] = source.first.directions.T
    volume = result.volume.viewed_like(TO_LPS @ axes)
    pixels, step, unit = _quantised(result, volume.voxels)
    with unchecked():  # The source's own values go out as they came in, so that the archive recognises the study.
        common = _identity(source) | _wording(result, unit) | _acquisition(result, source)
        series_uid = _uid(source.first.text("SeriesInstanceUID"), common, step, pixels.tobytes(), __version__)
        common |= _pixel_attributes(result, pixels, step, unit) | {
            "SpecificCharacterSet": "ISO_IR 192",
            "SOPClassUID": MRImageStorage,
            "ImageType": ["DERIVED", "SECONDARY", KINDS[result.suffix].image_type],
            "Modality": "MR",
            "BodyPartExamined": "BRAIN",
            "Manufacturer": "quickmri",
            "SoftwareVersions": __version__,
            "SeriesInstanceUID": series_uid,
            "SeriesNumber": FIRST_SERIES_NUMBER + 10 * (source.number % 10**6) + list(KINDS).index(result.suffix),
        }
        files = {}
        for index, plane in enumerate(_planes(volume, source)):
            own = {"SOPInstanceUID": _uid(series_uid, index), "PixelData": pixels[:, :, index].T.tobytes()}
            try:
                files[f"{plane['InstanceNumber']:04d}.dcm"] = _encoded(_dataset(**common, **plane, **own))
            except (ValueError, TypeError, OSError):  # The message would quote the value.
                raise InputError(f"{source.name} has a patient or study attribute that cannot be written") from None
    return files
