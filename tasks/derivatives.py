"""OUT as a BIDS derivative dataset: its description, and the names and sidecars of its images."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from infra.errors import InputError
from infra.ownership import STALE, OwnedFolder
from infra.records import Record
from infra.storage import Location, json_bytes
from infra.version import __version__
from tasks.quality import Judgement
from tasks.runner.items import Item, Product, Selection

if TYPE_CHECKING:
    import nibabel as nib

DESCRIPTION = "dataset_description.json"
IGNORED = ".bidsignore"
NOT_BIDS = (
    *("status.tsv", "*.log", "*.png", "*.html", "figures", "work"),
    *("recon", "mapping", "simulated", "evaluation", "cohort", STALE),
)


@dataclass(frozen=True)
class ResultImage:
    image: "nib.Nifti1Image"
    metadata: Mapping[str, Any]
    """What its sidecar says besides its sources and its doubts."""


def _stem(item: Item[Any], ending: str) -> str:
    session = f"ses-{item.session}/" * bool(item.session)
    return f"sub-{item.subject}/{session}anat/{item.name}_{ending}"


def _picture_path(item: Item[Any], ending: str) -> str:
    return f"figures/{item.name}_{ending}.jpg"


def expected_files(item: Item[Any], endings: Iterable[str], picture: str) -> list[str]:
    """Return the paths of an item's images, such as `desc-recon_T2w`, of their sidecars and of its picture."""
    images = [f"{_stem(item, ending)}{extension}" for ending in endings for extension in (".nii.gz", ".json")]
    return [*images, _picture_path(item, picture)]


def derivative_product(
    item: Item[Any], link: str, images: Mapping[str, ResultImage], judgement: Judgement, picture: tuple[str, bytes]
) -> Product:
    """Return an item's images with their sidecars, and its picture. `link` is the cohort's name in the sidecars."""
    from infra.nifti import image_bytes

    judgement, files = item.judged(judgement), {}
    sources = [f"bids:{link}:{quote(scan.bids_path)}" if scan.bids_path else scan.public_name for scan in item.scans]
    for ending, result in images.items():
        sidecar = {"Sources": sources, "QuickmriVersion": __version__, "Doubts": judgement.doubts, **result.metadata}
        files[f"{_stem(item, ending)}.nii.gz"] = image_bytes(result.image)
        files[f"{_stem(item, ending)}.json"] = json_bytes(sidecar)
    path = _picture_path(item, picture[0])
    return Product(files | {path: picture[1]}, judgement, picture=path, optional=[path])


def main_results(record: Record) -> dict[str, str]:
    """Return the reconstructions and maps that a record lists, as paths without extension by BIDS suffix."""
    stems = [path.removesuffix(".nii.gz") for path in record.outputs if path.endswith(".nii.gz")]
    return {stem.rpartition("_")[2]: stem for stem in stems if "_desc-recon_" in stem}


def linked_cohorts(out: Location) -> dict[str, str]:
    """Return the places of the BIDS cohorts behind OUT, by the names that sidecars know them by."""
    links = _description(out)[1].get("DatasetLinks", {})
    return {
        name: unquote(uri).removeprefix("file://") for name, uri in links.items() if uri.startswith(("file:", "s3:"))
    }


def _description(root: Location) -> tuple[bytes | None, dict[str, Any]]:
    if not (root / DESCRIPTION).exists():
        return None, {}
    content = (root / DESCRIPTION).read()
    try:
        found = json.loads(content)
        if any(maker["Name"] == "quickmri" for maker in found["GeneratedBy"][:1]):
            return content, found
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{root / DESCRIPTION} describes a dataset that quickmri did not make; choose another OUT")


def _ignores_all(root: Location) -> bool:
    return bool((root / IGNORED).identity()) and {name.encode() for name in NOT_BIDS} <= set(
        (root / IGNORED).read().split()
    )


def require_own_dataset(out: OwnedFolder) -> None:
    """Refuse an OUT whose description or `.bidsignore` is somebody else's."""
    _description(out.root)
    if not _ignores_all(out.root):
        try:
            out.require_replaceable(IGNORED)
        except InputError as error:
            raise InputError(f"{error}. To keep it, add these lines to it: {' '.join(NOT_BIDS)}") from None


def ignore_in_bids(out: OwnedFolder, name: str) -> None:
    """Add a file that only some runs write to OUT's `.bidsignore`, and keep what the user has added."""
    if (out.root / IGNORED).identity() and name.encode() not in (before := (out.root / IGNORED).read()).split():
        out.amend(IGNORED, before, before.rstrip(b"\n") + f"\n{name}\n".encode())


def describe_dataset(out: OwnedFolder, selection: Selection, models: Mapping[str, str]) -> None:
    """Add a cohort, and the model behind each kind of result, to OUT's description. The user's own keys stay."""
    content, before = _description(out.root)
    links = {selection.link: selection.cohort.root.uri} if selection.place == selection.cohort.root else {}
    after = {"Name": "quickmri results", "BIDSVersion": "1.10.0", "DatasetType": "derivative"} | before
    after |= {
        "GeneratedBy": [{"Name": "quickmri", "Version": __version__}, *before.get("GeneratedBy", [])[1:]],
        "DatasetLinks": before.get("DatasetLinks", {}) | links,
        "Models": before.get("Models", {}) | dict(models),
    }
    if not _ignores_all(out.root):
        out.store_file(IGNORED, "".join(f"{name}\n" for name in NOT_BIDS).encode())
    if after != before:
        out.amend(DESCRIPTION, content, json_bytes(after))
