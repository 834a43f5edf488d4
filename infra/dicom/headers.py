"""One MR file as a list of frames. Classic and enhanced files then look alike."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.uid import EnhancedMRImageStorage, LegacyConvertedEnhancedMRImageStorage, MRImageStorage

from infra.storage import Location

MR_IMAGES = (MRImageStorage, EnhancedMRImageStorage, LegacyConvertedEnhancedMRImageStorage)
_KEYWORDS = """
    PatientID PatientName PatientBirthDate StudyInstanceUID StudyDate StudyTime SeriesInstanceUID SeriesNumber
    SeriesDescription ProtocolName Manufacturer SOPClassUID SOPInstanceUID InstanceNumber ImagesInAcquisition
    ImageType FrameType ComplexImageComponent ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness
    Rows Columns ScanningSequence SequenceVariant EchoPulseSequence EchoPlanarPulseSequence InversionRecovery
    MRAcquisitionType EchoTime EffectiveEchoTime EchoNumbers RepetitionTime InversionTime InversionTimes FlipAngle
    DiffusionBValue ContrastBolusAgent AcquisitionMatrix InPlanePhaseEncodingDirection
    MRAcquisitionFrequencyEncodingSteps MRAcquisitionPhaseEncodingStepsInPlane
"""
_TAGS = {Tag(keyword): keyword for keyword in _KEYWORDS.split()}
_GROUP_KEYWORDS = """
    PlanePositionSequence PlaneOrientationSequence PixelMeasuresSequence MREchoSequence MRImageFrameTypeSequence
    MRTimingAndRelatedParametersSequence MRModifierSequence MRFOVGeometrySequence MRDiffusionSequence
"""
_GROUPS = {Tag(keyword) for keyword in _GROUP_KEYWORDS.split()}
"""The functional groups in which an enhanced file keeps what a classic one has at its top level."""
_PARTS = {
    "phase": {"P", "PHASE", "PHASE MAP"},
    "real": {"R", "REAL"},
    "imag": {"I", "IMAGINARY"},
}
_GE_PART, _PHILIPS_SLICES, _SIEMENS_PROTOCOL = Tag(0x0043, 0x102F), Tag(0x2001, 0x1018), Tag(0x0029, 0x1020)


class Contrast(NamedTuple):
    """What tells apart the volumes of one series."""

    part: str
    """It is mag, phase, real or imag, as BIDS names them."""
    echo_ms: float
    echo_number: int


@dataclass(frozen=True)
class Frame:
    """One slice, with the attributes that apply to it. Positions are in DICOM's LPS millimetres."""

    file: Location
    index: int | None
    """The number of the frame within an enhanced file, from 1."""
    attributes: Mapping[str, Any]

    def text(self, keyword: str) -> str:
        return str(self.attributes.get(keyword, "")).strip()

    def values(self, keyword: str) -> list[Any]:
        found = self.attributes.get(keyword, [])
        return found if isinstance(found, list) else [found]

    def number(self, *keywords: str) -> float:
        """Return the first value of the first of these attributes that the frame has, or zero."""
        found = [value for keyword in keywords for value in self.values(keyword) if isinstance(value, float)]
        return found[0] if found else 0.0

    @property
    def kinds(self) -> set[str]:
        """The terms of the image type."""
        return {str(term).upper() for term in self.values("FrameType") or self.values("ImageType")}

    @property
    def contrast(self) -> Contrast:
        terms = {self.text("ComplexImageComponent")} - {"", "MIXED"} or self.kinds
        part = next((part for part, marks in _PARTS.items() if marks & terms), "mag")
        return Contrast(part, round(self.number("EchoTime", "EffectiveEchoTime"), 3), int(self.number("EchoNumbers")))

    @property
    def is_placed(self) -> bool:
        counts = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2, "Rows": 1, "Columns": 1}
        return all([type(value) for value in self.values(key)] == [float] * count for key, count in counts.items())

    @property
    def position(self) -> np.ndarray:
        return np.array(self.values("ImagePositionPatient"))

    @property
    def directions(self) -> np.ndarray:
        """The unit vectors along a row, down a column and across the slice, as the rows of a matrix."""
        along, down = np.reshape(self.values("ImageOrientationPatient"), (2, 3))
        return np.array([along, down, np.cross(along, down)])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of pixels along a row and down a column."""
        return int(self.number("Columns")), int(self.number("Rows"))

    @property
    def pixel_mm(self) -> np.ndarray:
        """The steps along a row and down a column. DICOM gives them the other way round."""
        return np.array(self.values("PixelSpacing")[::-1])


@contextmanager
def unchecked() -> Iterator[None]:
    """Keep pydicom from quoting values that break the standard: a value can be a name or a date of birth."""
    with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        yield


def looks_like_dicom(start: bytes) -> bool:
    """Say whether a file starts with DICOM's preamble, or as one that was stored without it."""
    return start[128:132] == b"DICM" or bool(re.match(rb"[\x02\x08]\x00[\x00-\x18]\x00", start))


def parse(content: bytes) -> Dataset:
    return pydicom.dcmread(io.BytesIO(content), force=True)


def _plain(value: Any) -> Any:
    if isinstance(value, MultiValue | list):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, int | float) else str(value)


def _own_attributes(dataset: Dataset) -> dict[str, Any]:
    elements = [dataset[tag] for tag in _TAGS.keys() & dataset.keys()]
    found = {_TAGS[element.tag]: _plain(element.value) for element in elements if not element.is_empty}
    for tag in _GROUPS & dataset.keys():
        for item in dataset[tag].value[:1]:
            found |= _own_attributes(item)
    return found


def _stated_slices(dataset: Dataset, maker: str) -> int | None:
    """Return the number of slices that were prescribed. The standard has no attribute for it."""
    if maker.startswith("PHILIPS") and _PHILIPS_SLICES in dataset:
        return count if isinstance(count := dataset[_PHILIPS_SLICES].value, int) else None
    if maker.startswith("SIEMENS") and _SIEMENS_PROTOCOL in dataset:
        key = rb"sKSpace\.lImagesPerSlab" if dataset.get("MRAcquisitionType") == "3D" else rb"sSliceArray\.lSize"
        match = re.search(key + rb"\s*=\s*(\d+)", dataset[_SIEMENS_PROTOCOL].value or b"")
        return int(match[1]) if match else None
    return None


def is_complete(dataset: Dataset) -> bool:
    """Say whether a file holds all its pixels. pydicom drops compressed ones that lack their closing mark."""
    if not (pixels := dataset.get("PixelData")):
        return False
    bits = dataset.Rows * dataset.Columns * dataset.BitsAllocated * int(dataset.get("NumberOfFrames") or 1)
    return dataset["PixelData"].is_undefined_length or 8 * len(pixels) >= bits


def frames_of(file: Location, dataset: Dataset) -> list[Frame]:
    shared = _own_attributes(dataset)
    maker = str(shared.get("Manufacturer", "")).upper()
    if slices := _stated_slices(dataset, maker):
        shared["StatedSlices"] = float(slices)
    if maker.startswith("GE") and _GE_PART in dataset and dataset[_GE_PART].value in (1, 2, 3):
        shared["ComplexImageComponent"] = ("PHASE", "REAL", "IMAGINARY")[dataset[_GE_PART].value - 1]
    if not is_complete(dataset) or not dataset.get("PerFrameFunctionalGroupsSequence"):
        return [Frame(file, None, shared)]
    for group in dataset.get("SharedFunctionalGroupsSequence") or ():
        shared |= _own_attributes(group)
    groups = dataset.PerFrameFunctionalGroupsSequence
    return [Frame(file, index, shared | _own_attributes(group)) for index, group in enumerate(groups, 1)]
