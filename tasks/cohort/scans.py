"""A cohort as the stages see it, whatever its layout."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from infra.errors import InputError
from infra.placeholders import read_fetched
from infra.storage import Location, size_of

RAW_EXTENSIONS = (".mrd", ".h5")
MAX_NAMES_LISTED = 6
MAX_SIDECAR_BYTES = 64 * 2**20


def _read_sidecar(location: Location, identity: str) -> dict[str, Any]:
    """Converters copy free text from DICOM byte for byte, so stray bytes within a string are let through."""
    if size_of(identity) > MAX_SIDECAR_BYTES:
        raise InputError(f"{location}: larger than the limit of {MAX_SIDECAR_BYTES // 2**20} MB")
    content = read_fetched(location)
    try:
        metadata = json.loads(content.decode(json.detect_encoding(content), "replace"), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}: not valid JSON ({error})") from None
    if not isinstance(metadata, dict):
        raise InputError(f"{location}: a sidecar must be a JSON object")
    return metadata


@dataclass(frozen=True)
class Scan:
    """One image file, with the sidecars that apply to it."""

    location: Location
    identity: str
    """The file's `Location.identity()` when the cohort was listed. It is empty for a missing file."""
    entities: dict[str, str]
    """The BIDS entities in the order of the file name, starting with `sub`."""
    suffix: str
    sidecars: dict[Location, str] = field(default_factory=dict)
    """The sidecars with their identities, the most general first."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Metadata that follows from the cohort's layout. Sidecars override it."""
    bids_path: str = ""
    """The file's path within a BIDS cohort. In other layouts it is empty."""

    @property
    def public_name(self) -> str:
        """The name under which this scan may appear in results, logs and reports.

        The paths in a manifest can hold patients' names, so such a scan gets the name that BIDS would give it.
        """
        return self.bids_path or f"{self.stem(without=())}_{self.suffix}"

    @property
    def short_name(self) -> str:
        """The public name without its folders."""
        return self.public_name.rpartition("/")[2]

    @property
    def files(self) -> dict[Location, str]:
        """The image and its sidecars, with their identities."""
        return {self.location: self.identity, **self.sidecars}

    @property
    def is_raw(self) -> bool:
        """Whether the file holds raw k-space and no image."""
        return self.location.name.lower().endswith(RAW_EXTENSIONS)

    @property
    def suffix_is_stated(self) -> bool:
        """Whether the user named the suffix. A manifest's `moled` column does not say if it is T2w or T2starw."""
        return bool(self.bids_path)

    def metadata(self) -> dict[str, Any]:
        """Read the sidecars, and merge them as BIDS inheritance specifies."""
        merged = dict(self.implied)
        for sidecar, identity in self.sidecars.items():
            merged |= _read_sidecar(sidecar, identity)
        return merged

    def stem(self, without: tuple[str, ...] = ("part", "desc")) -> str:
        """Join the entities as a file name starts with them, as in `sub-01_run-2`."""
        return "_".join(f"{key}-{value}" for key, value in self.entities.items() if key not in without)

    def derivative(self, ending: str) -> str:
        """Return the path within OUT, without extension, of a result made from this scan.

        It keeps every entity that tells two scans apart, so no two scans share a result.
        """
        folders = [f"{key}-{self.entities[key]}" for key in ("sub", "ses") if key in self.entities]
        return "/".join([*folders, "anat", f"{self.stem()}_{ending}"])


@dataclass
class Exam:
    """The scans of one subject in one session."""

    subject: str
    session: str = ""
    scans: list[Scan] = field(default_factory=list)
    problem: str = ""
    """Why none of the exam can be used, if the layout already shows that."""
    passed_over: list[str] = field(default_factory=list)
    """Files that look like scans but are not named or placed as BIDS requires, by path within the exam's folder."""
    doubts: list[str] = field(default_factory=list)
    """What is unusual about the exam's listing, in words. Every result of the exam repeats these doubts."""

    @property
    def name(self) -> str:
        return f"sub-{self.subject}" + (f"_ses-{self.session}" if self.session else "")

    @property
    def entities(self) -> dict[str, str]:
        return {"sub": self.subject} | ({"ses": self.session} if self.session else {})

    def usable_scans(self) -> list[Scan]:
        """Return the scans, or raise the exam's problem if it has one."""
        if self.problem:
            raise InputError(self.problem)
        return self.scans

    @property
    def passed_over_note(self) -> str:
        """A sentence on the files that were passed over. It is empty if there are none."""
        if not self.passed_over:
            return ""
        names = ", ".join(self.passed_over[:MAX_NAMES_LISTED]) + ", ..." * (len(self.passed_over) > MAX_NAMES_LISTED)
        return (
            f"passed over {names}: a scan must lie in anat/ and end in its BIDS suffix, as in "
            f"{self.name}_echo-2_T2w.nii.gz; rename the files, or list them in a manifest"
        )

    def missing(self, message: str) -> InputError:
        """Make the error for a scan that the exam lacks, naming any files that may have been meant as that scan."""
        return InputError("; ".join(filter(None, [message, self.passed_over_note])))


@dataclass(frozen=True)
class Cohort:
    """The exams that a BIDS folder, a manifest or a folder of IXI files holds."""

    root: Location
    """The BIDS folder, or the folder that holds the manifest."""
    exams: list[Exam]

    def require_apart(self, *destinations: Location) -> None:
        """Refuse to write into the cohort's own folder or into one of its subjects' folders."""
        root = self.root.resolved()
        for destination in destinations:
            if (real := destination.resolved()) == root or real.url.startswith(f"{root.url}/sub-"):
                raise InputError(f"{destination} is part of the cohort, and inputs are never written to")


def files_of(*scans: Scan | None) -> dict[Location, str]:
    """Collect the images and sidecars of several scans, with their identities."""
    return {location: identity for scan in scans if scan for location, identity in scan.files.items()}


def redact(message: str, scans: Iterable[Scan]) -> str:
    """Replace the paths and file names that a manifest gave for these scans by their public names.

    Every message passes through here before it reaches a log, a status table or a report.
    """
    public: dict[str, str] = {}
    for scan in (scan for scan in scans if not scan.bids_path):
        for location in scan.files:
            name = scan.public_name if location == scan.location else f"{scan.public_name}.json"
            # A bare word is left alone, because it could as well be part of the message.
            spellings = [location.url, location.uri, *([location.name] if "." in location.name else [])]
            public |= {" ".join(spelling.split()): name for spelling in spellings} | dict.fromkeys(spellings, name)
    if not (public := {spelling: name for spelling, name in public.items() if spelling in message}):
        return message
    longest_first = "|".join(map(re.escape, sorted(public, key=len, reverse=True)))
    return re.sub(longest_first, lambda match: public[match[0]], message)
