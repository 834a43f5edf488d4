"""A cohort as the stages see it, whatever its layout."""

from dataclasses import dataclass, field
from typing import Any

from infra.errors import InputError
from infra.storage import Location


@dataclass(frozen=True)
class Scan:
    location: Location
    identity: str
    entities: dict[str, str]
    """In the order of the file name, from `sub`."""
    suffix: str
    sidecars: dict[Location, str] = field(default_factory=dict)
    """With their identities, the most general first."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Metadata that the layout gives, and that sidecars override."""

    @property
    def files(self) -> dict[Location, str]:
        return {self.location: self.identity, **self.sidecars}

    def metadata(self) -> dict[str, Any]:
        merged = dict(self.implied)
        for sidecar in self.sidecars:
            content = sidecar.read_json()
            if not isinstance(content, dict):
                raise InputError(f"{sidecar}: a sidecar must be a JSON object")
            merged |= content
        return merged

    def stem(self, without: tuple[str, ...] = ("part", "desc")) -> str:
        """The entities as a file name starts with them."""
        return "_".join(f"{key}-{value}" for key, value in self.entities.items() if key not in without)

    def derivative(self, ending: str, without: tuple[str, ...] = ("part", "desc")) -> str:
        """The path within OUT, less its extension, of something made from this scan."""
        folders = [f"{key}-{self.entities[key]}" for key in ("sub", "ses") if key in self.entities]
        return "/".join([*folders, "anat", f"{self.stem(without)}_{ending}"])


@dataclass
class Exam:
    """One session of one subject."""

    subject: str
    session: str = ""
    scans: list[Scan] = field(default_factory=list)
    problem: str = ""
    """Why none of it can be used, where the layout already shows that."""

    @property
    def name(self) -> str:
        return f"sub-{self.subject}" + (f"_ses-{self.session}" if self.session else "")

    def usable_scans(self) -> list[Scan]:
        if self.problem:
            raise InputError(self.problem)
        return self.scans

    @property
    def entities(self) -> dict[str, str]:
        return {"sub": self.subject} | ({"ses": self.session} if self.session else {})


@dataclass(frozen=True)
class Cohort:
    root: Location
    exams: list[Exam]

    def require_apart(self, *destinations: Location) -> None:
        for destination in destinations:
            if destination == self.root or destination.url.startswith(f"{self.root.url}/sub-"):
                raise InputError(f"{destination} is part of the cohort, and inputs are never written to")


def files_of(*scans: Scan | None) -> dict[Location, str]:
    return {location: identity for scan in scans if scan for location, identity in scan.files.items()}
