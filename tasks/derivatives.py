"""OUT as a BIDS derivative dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from infra.version import __version__
from tasks.cohort.scans import Scan

DESCRIPTION = "dataset_description.json"
_NOT_BIDS = (
    "status.tsv",
    "*.log",
    "*.png",
    "*.html",
    "figures",
    "work",
    "recon",
    "mapping",
    "simulated",
    "evaluation",
    "cohort",
)


@dataclass(frozen=True)
class Derivatives:
    root: Location
    cohort: Location

    def __post_init__(self) -> None:
        self.description()

    @property
    def _link(self) -> str:
        """Several cohorts can feed one OUT, so each has a name of its own."""
        return f"raw{digest(self.cohort.url)[:6]}"

    def description(self) -> dict[str, Any]:
        if not (self.root / DESCRIPTION).identity():
            return {}
        found = (self.root / DESCRIPTION).read_json()
        if not isinstance(found, dict) or found.get("GeneratedBy", [{}])[0].get("Name") != "quickmri":
            raise InputError(f"{self.root} holds a dataset that quickmri did not make; choose another OUT")
        return found

    def models(self) -> dict[str, str]:
        """The weights behind each kind of result here."""
        return dict(self.description().get("Models", {}))

    def write_description(self, models: Mapping[str, str] | None = None) -> None:
        before = self.description()
        after = {
            "Name": "quickmri results",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": "quickmri", "Version": __version__}],
            "DatasetLinks": before.get("DatasetLinks", {}) | {self._link: self.cohort.uri},
            "Models": before.get("Models", {}) | dict(models or {}),
        }
        if after != before:
            (self.root / ".bidsignore").write("".join(f"{name}\n" for name in _NOT_BIDS).encode())
            (self.root / DESCRIPTION).write_json(after)

    def describe(self, stem: str, sources: Iterable[Scan], metadata: Mapping[str, Any]) -> list[str]:
        """Write an image's sidecar, and return the paths of both."""
        uris = [
            f"bids:{self._link}:{quote(scan.location.url.removeprefix(self.cohort.url).lstrip('/'))}"
            if self.cohort.holds(scan.location)
            else scan.location.uri
            for scan in sources
        ]
        (self.root / f"{stem}.json").write_json({"Sources": uris, "QuickmriVersion": __version__, **metadata})
        return [f"{stem}.nii.gz", f"{stem}.json"]

    def illustrate(self, stem: str, picture: bytes) -> str:
        """Store an image's picture for the report, and return its path."""
        (self.root / (path := f"figures/{stem.rpartition('/')[2]}.jpg")).write(picture)
        return path
