"""The MR series in a folder, whatever its files are called and however they are nested."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from infra.dicom.headers import MR_IMAGES, Contrast, Frame, frames_of, is_complete, looks_like_dicom, parse, unchecked
from infra.errors import InputError
from infra.records import digest
from infra.storage import Location, size_of

MAX_FILE_BYTES = 2**31
FIRST_READ = 2**20
"""A classic file is fetched with one request of this many bytes, and a large file that is no DICOM no further."""
READERS = 16
GAP_TOLERANCE = 0.05
"""Neighbouring slices lie equally far apart, within this share of the usual distance."""
SAME_PLACE_MM = 0.01


class Patient(NamedTuple):
    """All three count, since an anonymiser may give everybody one number, or one name."""

    number: str
    name: str
    birth_date: str


def _patient(frame: Frame) -> Patient:
    name = frame.text("PatientName").upper().rstrip("^ ")
    return Patient(frame.text("PatientID"), name, frame.text("PatientBirthDate"))


def without_identity(text: str, patients: Iterable[Patient]) -> str:
    """Blank out the patients' names, numbers and dates of birth, which turn up in descriptions and file names."""
    words = {word for each in patients for word in (each.number, each.birth_date, *re.findall(r"[^\W_]+", each.name))}
    text = "".join(filter(str.isprintable, text))
    for word in sorted((word for word in words if len(word) > 1), key=len, reverse=True):
        # A short name would also match within ordinary words, as Li does in "slice".
        text = re.sub(
            re.escape(word) if len(word) > 3 else rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", "*", text, flags=re.I
        )
    return text


@dataclass
class Series:
    frames: list[Frame]
    truncated: list[Location] = field(default_factory=list)

    @cached_property
    def first(self) -> Frame:
        """A frame of the first echo, and of its magnitude if there is one."""
        return min(self.frames, key=lambda frame: (frame.contrast.part != "mag", frame.contrast))

    @property
    def patient(self) -> Patient:
        return _patient(self.first)

    @property
    def study(self) -> str:
        return self.first.text("StudyInstanceUID")

    @property
    def number(self) -> int:
        return int(self.first.number("SeriesNumber"))

    @property
    def description(self) -> str:
        return without_identity(self.first.text("SeriesDescription") or self.first.text("ProtocolName"), [self.patient])

    @property
    def name(self) -> str:
        return f"series {self.number}" + f' "{self.description}"' * bool(self.description)

    @property
    def key(self) -> str:
        """A digest by which the series is known again."""
        return digest(self.study, self.first.text("SeriesInstanceUID"))

    @cached_property
    def volumes(self) -> dict[Contrast, list[Frame]]:
        """The frames of each part and echo, in the order of their positions across the slices."""
        normal, volumes = self.first.directions[2], defaultdict(list)
        for frame in sorted(self.frames, key=lambda frame: frame.position @ normal):
            volumes[frame.contrast].append(frame)
        return dict(sorted(volumes.items()))

    def echoes(self, part: str = "mag") -> list[Contrast]:
        return [contrast for contrast in self.volumes if contrast.part == part]

    @cached_property
    def is_one_stack(self) -> bool:
        """Whether all slices are parallel, unlike those of a localiser."""
        return all(frame.is_placed for frame in self.frames) and bool(
            np.ptp([frame.values("ImageOrientationPatient") for frame in self.frames], axis=0).max() < 2e-3
        )

    @property
    def is_mosaic(self) -> bool:
        return "MOSAIC" in self.first.kinds

    @cached_property
    def slices(self) -> list[Frame]:
        """One frame at each position of the first volume."""
        return [frames[0] for frames in self._by_position(self.volumes[self.first.contrast])]

    def _by_position(self, frames: list[Frame]) -> list[list[Frame]]:
        depths = np.array([frame.position for frame in frames]) @ self.first.directions[2]
        starts = [0, *(np.flatnonzero(np.diff(depths) > SAME_PLACE_MM) + 1), len(frames)]
        return [frames[start:end] for start, end in pairwise(starts)]

    def require_whole(self) -> None:
        """Refuse a series with a truncated file or a missing slice, of which a converter would still make a volume."""
        if self.truncated:
            raise InputError(f"its file {without_identity(self.truncated[0].name, [self.patient])} is truncated")
        if not self.is_one_stack:
            raise InputError("its slices are not parallel, or do not say where they lie")
        stacks = [self._by_position(frames) for frames in self.volumes.values()]
        for stack in stacks:
            gaps = np.diff([frames[0].position @ self.first.directions[2] for frames in stack])
            if len(gaps) and np.ptp(gaps) > GAP_TOLERANCE * gaps.min():
                raise InputError(
                    f"a slice is missing: slices {gaps.argmax() + 1} and {gaps.argmax() + 2} lie {gaps.max():.3g} mm "
                    f"apart, and others {gaps.min():.3g} mm"
                )
        if len({(len(stack), len(frames)) for stack in stacks for frames in stack}) > 1:
            raise InputError("a slice is missing, or is there twice: its echoes, parts or repetitions differ in number")
        if "ORIGINAL" in self.first.kinds and not self.is_mosaic:
            self._require_ends()

    def _require_ends(self) -> None:
        """A missing first or last slice leaves no gap, so only the header's counts show it."""
        if (stated := self.first.number("StatedSlices")) > len(self.slices):
            raise InputError(f"a slice is missing: it has {len(self.slices)} of the {stated:.0f} that were acquired")
        if self.first.index is not None:
            return
        if (stated := self.first.number("ImagesInAcquisition")) > len(self.frames):
            raise InputError(f"a slice is missing: it has {len(self.frames)} of its {stated:.0f} images")
        numbers = sorted(frame.number("InstanceNumber") for frame in self.frames)
        if 1 < numbers[0] <= len(numbers) == numbers[-1] - numbers[0] + 1:
            raise InputError(f"a slice is missing: its images are numbered from {numbers[0]:.0f}")


@dataclass(frozen=True)
class DicomFolder:
    series: list[Series]
    """They are in the order of their studies' dates, and of their numbers within a study."""
    unreadable: list[str]
    """The names of DICOM files that are too damaged to say which series they belong to."""
    other_files: Counter[str]
    """The files that are no MR images, counted by kind."""


def _fetch(file: Location, size: int) -> bytes | None:
    """Return a DICOM file's content, nothing for one that cannot be read, and None for any other file."""
    try:
        if not looks_like_dicom(start := file.read(FIRST_READ)):
            return None
        return start if size <= FIRST_READ else file.read() if size <= MAX_FILE_BYTES else b""
    except InputError:
        return b""


def _contents(root: Location) -> Iterator[tuple[Location, bytes | None]]:
    def unreadable(_: str) -> None:
        raise InputError("a folder within the DICOM folder cannot be read; check its permissions")

    if not (listing := sorted(root.files(unreadable=unreadable).items())):
        raise InputError(f"{root} does not exist or is empty")
    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(listing), READERS):  # A batch at a time, so that a large folder fits into memory.
            files, sizes = zip(
                *((root / path, size_of(each)) for path, each in listing[start : start + READERS]), strict=True
            )
            yield from zip(files, pool.map(_fetch, files, sizes), strict=True)


def _series_of(files: list[tuple[list[Frame], bool]]) -> Series:
    """Make a series of its files' frames, each given with whether the file is complete. Copies count once."""
    whole = {
        (frames[0].text("SOPInstanceUID"), frames[0].text("ImagePositionPatient"), frames[0].contrast): frames
        for frames, complete in files
        if complete
    }
    names = {key[0] for key in whole}
    broken = [frames[0] for frames, complete in files if not complete and frames[0].text("SOPInstanceUID") not in names]
    frames = [frame for _, each in sorted(whole.items()) for frame in each]
    # A scanner may export a series both ways. Its classic files are the ones that converters read best.
    classic = [frame for frame in frames if frame.index is None]
    return Series(classic or frames or broken, [frame.file for frame in broken])


def read_folder(root: Location) -> DicomFolder:
    """Read the header of every file in a folder, and group the MR images by patient, study and series."""
    grouped: dict[tuple[object, ...], list[tuple[list[Frame], bool]]] = defaultdict(list)
    damaged, others = [], Counter[str]()
    for file, content in _contents(root):
        if content is None:
            others["not DICOM"] += 1
            continue
        try:
            with unchecked():
                dataset = parse(content)
                kind = dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
                if kind not in MR_IMAGES:
                    others[kind.name if kind.name != kind else "a private class"] += 1
                    continue
                frames, complete = frames_of(file, dataset), is_complete(dataset)
                key = _patient(frames[0]), dataset.StudyInstanceUID, dataset.SeriesInstanceUID
            grouped[key].append((frames, complete))
        except Exception:  # pydicom answers damage with errors of many kinds, which may quote the header.
            damaged.append(file.name)
    series = [_series_of(files) for files in grouped.values()]
    series.sort(
        key=lambda each: (each.first.text("StudyDate"), each.first.text("StudyTime"), each.study, each.number, each.key)
    )
    patients = {each.patient for each in series}
    return DicomFolder(series, [without_identity(name, patients) for name in damaged], others)
