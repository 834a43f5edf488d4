"""Records for the files of a folder that a release with format 1 wrote.

That release kept its records in the work area, which may be gone. So its files are recognised by what they say of
themselves. An image that no record vouches for is marked as such: it is then moved
to `stale/` where it would otherwise be replaced.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from infra.errors import InputError
from infra.fingerprints import content_fingerprint
from infra.ownership import RECORDS, OwnedFolder, single_file
from infra.records import UNVOUCHED, Record, Written, digest
from infra.storage import Location, size_of
from tasks.anatomy.requests import settings_key
from tasks.anatomy.settings import PreprocessSettings
from tasks.runner.items import Completion

RELEASE = "0.1.0"
ADOPTED = "format-2"
"""The name of an empty record, which says that a folder has been searched for the files of format 1."""
_SIDECAR = re.compile(r"sub-([^/]+)/(?:ses-([^/]+)/)?anat/(.+)_desc-(recon|uncertainty|preproc|brain)_(\w+)\.json")
_BUNDLE = re.compile(r"(?:folds/([^/]+)/)?model/bundle\.json")
_SHARD = re.compile(r"samples\.zarr/\w+/c/(\d+)/.*")
_TEMPLATE = re.compile(r"templates/([^/]+)\.zarr/.*")
_FOLDERS = re.compile(r"(sub-[^/]+|figures|model|tensorboard|folds|samples\.zarr|templates)(/.*)?")
_BESIDE_A_MODEL = ("training.tsv", "tensorboard/events.out.tfevents.quickmri", "samples.jpg")
_IGNORED = b"status.tsv\n*.log\n*.png\n*.html\nfigures\nwork\nrecon\nmapping\nsimulated\nevaluation\ncohort\n"
_BEGINNINGS = {
    "status.tsv": rb"subject\tsession\tstage\tstatus\treason\titem\n",
    "report.html": rb"(?s)<!doctype html>.{,200}<title>quickmri report</title>",
    "quickmri.log": rb"\d{4}-\d\d-\d\d [\d:,]+ [A-Z]+ [\w.]+: |\Z",
    ".bidsignore": re.escape(_IGNORED) + rb"\Z",
}
_TABLES = {
    "scores-recon.tsv": rb"scan\tsubject\ttrained_on\t",
    "scores-mapping.tsv": rb"(fold\t)?map\tmethod\tsamples\t",
    "table-inputs.tsv": rb"region\tratio\tnetwork\tinputs\t",
    "table-networks.tsv": rb"region\tratio\tnetwork\tinputs\t",
    "training.tsv": rb"phase\tstep\tseconds\tloss\tvalidation_loss\n",
}


def earlier_records(work: Location, wanted: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and the content of each record of format 1 in the wanted folders of a work area's `records/`."""
    for path in (work / "records").files(wanted):
        if re.fullmatch(r"[\w-]+-[0-9a-f]{8}/[^/]+\.json", path):
            with suppress(InputError, AttributeError):
                record = (work / f"records/{path}").read_json()
                if record.get("format") == 1 and {"key", "outputs", "paths"} <= record.keys():
                    yield f"records/{path}", record


class _Adoption:
    def __init__(self, root: Location, out: Location, work: Location) -> None:
        self._root, self._files = root, root.files(lambda folder: bool(_FOLDERS.fullmatch(folder)))
        place = digest(root.url.removeprefix(out.url) if out.holds(work) else root.url)[:8]
        self._recorded = {
            path: (record, identity)
            for _, record in earlier_records(work, lambda folder: folder.endswith(place))
            for path, identity in record["outputs"].items()
        }
        self.records: dict[str, Record] = {}

    def _json(self, path: str) -> dict[str, Any]:
        with suppress(InputError):
            if isinstance(content := (self._root / path).read_json(), dict):
                return content
        return {}

    def _is_recorded(self, path: str) -> bool:
        """A copy has another date, so only the size is compared."""
        return path in self._recorded and size_of(self._recorded[path][1]) == size_of(self._files[path])

    def _add(self, name: str, paths: Iterable[str], sure: Callable[[str], bool], **details: Any) -> None:
        outputs = {}
        for path in filter(self._files.get, paths):
            # Only a file that was not touched since its record may later be deleted without a copy in stale/.
            is_untouched = sure(path) or self._recorded.get(path, ("", ""))[1] == self._files[path]
            fingerprint = UNVOUCHED * (not is_untouched) + content_fingerprint((self._root / path).read())
            outputs[path] = Written(self._files[path], fingerprint)
        completion = Completion(item=name.partition("/")[2], version=RELEASE, **details) if details else None
        self.records[name] = Record(outputs, completion.model_dump(mode="json") if completion else {})

    def _key(self, paths: list[str]) -> str:
        """Return the key of the record that lists these files, if all of its files are as it says."""
        record = self._recorded.get(paths[0], ({"key": "", "outputs": {}}, ""))[0]
        whole = all(path in self._files and self._is_recorded(path) for path in record["outputs"])
        return str(record["key"]) if whole else ""

    def results(self) -> None:
        found: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        sidecars: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
        for path in sorted(self._files):
            if (match := _SIDECAR.fullmatch(path)) and (sidecar := self._json(path)).get("QuickmriVersion") == RELEASE:
                link = next((each.split(":")[1] for each in sidecar["Sources"] if each.startswith("bids:")), "")
                model = sidecar.get("Model", {}).get("Key", "")
                result = match[1], match[2] or "", match[3], model, link
                found[result][path.removesuffix(".json")] = match[5]
                sidecars[result] |= sidecar
        for (subject, session, name, model, link), stems in found.items():
            paths = [f"{stem}{extension}" for stem in stems for extension in (".nii.gz", ".json")]
            pictures = [f"figures/{stem.rpartition('/')[2]}.jpg" for stem in stems]
            pictures = [
                each for each in (pictures if model else [f"figures/{name}_desc-preproc.jpg"]) if each in self._files
            ]
            sidecar = sidecars[subject, session, name, model, link]
            group = "-".join(["infer", *sorted(set(stems.values()))]) if model else "export"
            self._add(
                f"{group}/{name}",
                paths + pictures,
                lambda _: False,
                stage=group.partition("-")[0],
                subject=subject,
                session=session,
                cohort=link,
                model=model,
                settings=settings_key(PreprocessSettings(**sidecar["Settings"])) if "Settings" in sidecar else "",
                format_1_key=self._key(paths),
                facts={"sources": list(map(digest, sidecar["Sources"]))},
                picture="".join(pictures[:1]),
                optional=pictures,
            )

    def models(self) -> None:
        for path in self._files:
            if (match := _BUNDLE.fullmatch(path)) and (card := self._json(path)).get("version") == RELEASE:
                folder, stage = path.removesuffix("model/bundle.json"), f"train-{card['task']}"
                beside = [f"{folder}{name}" for name in _BESIDE_A_MODEL]
                self._add(
                    f"folds/{match[1]}" if match[1] else "training/model",
                    [f"{folder}model/weights.safetensors", path, *beside],
                    lambda _: False,
                    stage="cross-validate" if match[1] else stage,
                    format_1_key=card["training"]["key"],
                    optional=beside,
                )

    def simulated_set(self) -> None:
        store = self._json("samples.zarr/zarr.json").get("attributes", {})
        if store.get("format") != 1 or "every_shard_is_stored" in store:
            store = {}
        manifest = self._json("simulation.json") if store else {}
        parts: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self._files):
            if (match := _TEMPLATE.fullmatch(path)) and (store or path in self._recorded):
                parts[f"templates/{match[1]}"].append(path)
            elif (match := _SHARD.fullmatch(path)) and store:
                parts[f"simulate/shard-{int(match[1]):06}"].append(path)
            elif re.fullmatch(r"samples\.zarr/(\w+/)?zarr\.json", path) and store:
                parts["manifest/manifest"].append(path)
        if manifest:
            parts["simulate/shard-000000"].append("samples.jpg")
            parts["manifest/manifest"].append("simulation.json")
        for name, paths in parts.items():
            stage = "templates" if name.startswith("templates/") else "simulate"
            self._add(name, paths, lambda path: path != "samples.jpg", stage=stage, format_1_key="")

    def single_files(self) -> None:
        def begins(path: str, pattern: bytes) -> bool:
            return bool(self._files.get(path) and re.match(pattern, (self._root / path).read(1024)))

        for path, pattern in _BEGINNINGS.items():
            if begins(path, pattern) and (path != "quickmri.log" or ".quickmri.lock" in self._files):
                self._add(single_file(path), [path], lambda _: True)
        tables: dict[str, list[str]] = defaultdict(list)
        for path, pattern in _TABLES.items():
            if begins(path, pattern):
                tables["mapping" if "mapping" in path else "recon" if path != "training.tsv" else ""].append(path)
        if tables.pop("", None) and "training/model" not in self.records:  # These are an unfinished training's curves.
            self._add("training/model", _BESIDE_A_MODEL[:2], lambda _: True)
        for method, paths in tables.items():
            self._add(f"tables/{method}", paths, lambda _: False)

    def demo(self) -> None:
        """The demo's cohort and picture are known from the records alone."""
        subjects = defaultdict(list)
        for path, (record, _) in self._recorded.items():
            if path.startswith(("train/", "test/", "truth/")):
                self._files[path] = (self._root / path).identity() or ""
                subjects[next(iter(record["outputs"])).split("/")[1]].append(path)
        for name, paths in subjects.items():
            self._add(f"cohort/{name}", paths, lambda _: False, stage="cohort")
        if "demo.png" in self._files and (self._root / "cohort/truth/T2w.nii.gz").identity():
            self._add(single_file("demo.png"), ["demo.png"], lambda _: True)


def open_folder(root: Location, out: Location, work: Location) -> OwnedFolder:
    """Open a folder for results. What format 1 left there gets records, which are stored when a run writes."""
    folder, marker = OwnedFolder(root), root / f"{RECORDS}/{ADOPTED}.json"
    if not marker.identity():
        adoption = _Adoption(root, out, work)
        for step in (adoption.results, adoption.models, adoption.simulated_set, adoption.single_files, adoption.demo):
            step()
        for name, record in adoption.records.items():
            if name not in folder.records:
                folder.revise(name, record)
        folder.revise(ADOPTED, Record())
    return folder
