"""The simulation stage: templates, then shards of samples, then the manifest that marks the set as finished.

A finished set only grows. One with other settings or templates is built beside it, and replaces it once complete.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from infra.arrays import group_files
from infra.errors import InputError, reason
from infra.ownership import OWN_FOLDER, OwnedFolder
from infra.records import digest
from infra.storage import Location, locate, size_of
from models.physics.echoes import main_echoes
from models.physics.protocol import Protocol
from tasks.cohort.label_maps import list_label_maps
from tasks.cohort.pairing import template_scans
from tasks.cohort.scans import files_of
from tasks.format_1.sets import was_made_by
from tasks.protocols.loading import load_protocol
from tasks.runner import format_1_keys
from tasks.runner.items import Completion, Item, Product, Rejection, Selection, Stage
from tasks.runner.planning import completions
from tasks.runner.run import Run
from tasks.simulate.samples import Generator
from tasks.simulate.settings import SimulateSettings
from tasks.simulate.shards import METADATA, index_files, shard_paths, simulate_shard
from tasks.simulate.templates import Source, make_template
from tasks.simulated_set import MANIFEST, SHARD, STORE, Template, open_simulated_set

VERSION = 1
"""Raise this when the same settings give other samples."""
VALIDATION_SHARE = 0.1
DEFAULT_HEADS = 8
_DRAWN = {"lesion_share", "phantom_share", "vary_contrast", "seed", "nonidealities"}
_MANIFEST_RECORD = "manifest/manifest"
_WHAT = "a simulated set"


def _template_entries(settings: SimulateSettings, selection: Selection | None) -> list[Item[Source] | Rejection]:
    entries: list[Item[Source] | Rejection] = []
    for number in range(settings.heads or (0 if selection or settings.label_maps else DEFAULT_HEADS)):
        seed = settings.seed * 1000 + number
        entries.append(
            Item(
                f"head-{number:03}",
                Source("built-in", seed=seed),
                settings=digest(VERSION, seed),
                format_1_key=format_1_keys.built_in_head(seed),
            )
        )
    label_maps = list_label_maps(locate(settings.label_maps)) if settings.label_maps else {}
    for number, (file, identity) in enumerate(label_maps.items()):
        source, key = Source("labels", label_map=file), digest(VERSION, "labels")
        entries.append(Item(f"labels-{number:03}", source, files={file: identity}, settings=key))
    times = settings.echo_times_ms and (settings.echo_times_ms[0] / 1e3, settings.echo_times_ms[1] / 1e3)
    for exam in selection.cohort.exams if selection else ():
        try:
            route, scans = template_scans(exam)
        except InputError as error:
            entries.append(Rejection("templates", exam, exam.name, reason(error)))
            continue
        item = Item(exam.name, Source(route, scans, echo_times=times), [scan for scan in scans if scan])
        earlier_key = format_1_keys.template(route, files_of(*scans), times)
        chosen = digest(VERSION, route, times)
        entries.append(
            replace(item, settings=chosen, subject=exam.subject, session=exam.session, format_1_key=earlier_key)
        )
    return [
        replace(each, outputs=[f"templates/{each.name}.zarr/zarr.json"]) if isinstance(each, Item) else each
        for each in entries
    ]


def _write_template(item: Item[Source]) -> Product:
    maps, spacing, figures = make_template(item.job)
    judgement = figures.judge(item.scans[0].location if item.scans else item.name)
    files = group_files(f"templates/{item.name}.zarr", {"maps": maps}, {"spacing_mm": spacing.tolist()})
    return Product(files, judgement, {"slices": len(maps)})


def _require_trainable(protocol: Protocol, settings: SimulateSettings) -> None:
    if not main_echoes(protocol):
        raise InputError(f"{settings.protocol}: no pulse's echo falls within a train; see `quickmri protocol`")
    if settings.nonidealities.repetition_s[0] <= protocol.trains[-1].end - protocol.pulses[0].time:
        raise InputError("repetition_s is shorter than the sequence")


@dataclass(frozen=True)
class _Order:
    """The set that was asked for."""

    protocol: Protocol
    settings: SimulateSettings
    entries: Sequence[Item[Source] | Rejection]
    template_keys: dict[str, str]
    """By name, a digest of each template's scans, which does not depend on where they lie."""

    @property
    def drawn(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", include=_DRAWN)

    @property
    def items(self) -> list[Item[Source]]:
        return [entry for entry in self.entries if isinstance(entry, Item)]

    @property
    def key(self) -> str:
        chosen = self.settings.model_dump(mode="json", include=_DRAWN, exclude_defaults=True)
        return digest(VERSION, asdict(self.protocol), chosen, self.template_keys)

    def is_in(self, folder: OwnedFolder) -> bool:
        """Return whether a folder holds this set, finished, with any number of samples."""
        return bool(folder.records[_MANIFEST_RECORD].details["settings"] == self.key)

    def templates(self, made: dict[str, Completion]) -> tuple[Template, ...]:
        """Whole subjects are held out for validation, wherever there are at least two."""
        items = [item for item in self.items if item.name in made]
        subjects = sorted({item.subject or item.name for item in items}, key=digest)
        held_out = subjects[: max(1, round(VALIDATION_SHARE * len(subjects)))] if len(subjects) > 1 else []
        return tuple(
            Template(
                item.name,
                owner := item.subject or item.name,
                self.template_keys[item.name],
                made[item.name].facts["slices"],
                owner in held_out,
                item.format_1_key,
            )
            for item in items
        )

    def set_key(self, templates: Sequence[Template]) -> str:
        listed = [asdict(replace(each, format_1_key="")) for each in templates]
        return digest(VERSION, asdict(self.protocol), self.drawn, listed)


def _is_finished(folder: OwnedFolder) -> bool:
    record = folder.records.get(_MANIFEST_RECORD)
    return bool(record and record.details and MANIFEST in record.outputs and (folder.root / MANIFEST).identity())


def _build(run: Run, order: _Order, root: Location, grows: bool) -> bool:
    """Make or complete the set in `root`, and return whether it is finished. With `grows`, it was so before."""
    folder, settings = run.folder(root), order.settings
    stage = partial(Stage, root=root, what=_WHAT, overwrite=settings.overwrite or grows)
    made = run.complete(stage("templates", "templates", _write_template, "ray", entries=order.entries))
    sizes = [settings.samples]
    if grows:
        manifest = (root / MANIFEST).read_json()
        templates = tuple(Template(**template) for template in manifest["templates"])
        sizes.append(manifest["samples"])
    else:
        templates = order.templates(made)
    is_ready = bool(templates) and all(template.name in made for template in templates)
    if not is_ready and not run.rehearsing:
        return False

    stored = {each.item: each for each in completions(folder, "simulate".__eq__).values()}
    sizes += [
        int(name[6:]) * SHARD + each.facts["samples"] for name, each in stored.items() if each.settings == order.key
    ]
    samples, key = max(sizes), order.set_key(templates)
    generator = Generator(root, order.protocol, settings, templates)
    shards = [
        Item(
            f"shard-{start // SHARD:06}",
            indices := range(start, min(start + SHARD, samples)),
            settings=order.key,
            state=digest(key, indices.stop),
            outputs=shard_paths(start),
        )
        for start in range(0, samples, SHARD)
    ]
    sentence = (
        f"{samples} {order.protocol.name} scans were simulated from {len(templates)} templates, as sums over the "
        "coherence pathways of the Bloch equations, with random field, gradient, motion and noise errors."
    )
    # The stored shards come last, since a finished set cannot be opened once its last one has grown.
    for part in ([each for each in shards if (each.name in stored) == side] for side in (False, True)):
        process = partial(simulate_shard, generator)
        is_ready &= len(run.complete(stage("simulate", "simulate", process, "ray", entries=part))) == len(part)
        if not is_ready and not run.rehearsing:
            return False

    records = [folder.records[f"simulate/{each.name}"] for each in shards] if is_ready else []
    files = {
        path.removeprefix(f"{STORE}/"): str(size_of(written.identity))
        for record in records
        for path, written in record.outputs.items()
        if path.startswith(STORE)
    }
    item = Item("manifest", None, settings=order.key, state=digest(key, samples, files), outputs=[*METADATA, MANIFEST])
    index = Product(index_files(generator, key, samples, {"settings": order.drawn, "files": files}))
    if not run.complete(stage("simulate", "manifest", lambda _: index, "inline", entries=[item], description=sentence)):
        return False
    kept = {f"simulate/{each.name}" for each in shards} | {f"templates/{name}" for name in made} | {_MANIFEST_RECORD}
    for name in () if run.rehearsing else _parts(folder) - kept:
        folder.discard(name)
    return is_ready


def _parts(folder: OwnedFolder) -> set[str]:
    return {name for name in folder.records if name.startswith(("templates/", "simulate/", "manifest/"))}


def _move(staging: OwnedFolder, folder: OwnedFolder) -> None:
    """Replace a set by a finished one. The manifest goes first and comes last, so that no mixture is ever opened."""
    folder.discard(_MANIFEST_RECORD)
    for name in _parts(folder) - _parts(staging):
        folder.discard(name)
    for name in sorted(_parts(staging), key=_MANIFEST_RECORD.__eq__):
        record = staging.records[name]
        present = [path for path in record.outputs if (staging.root / path).identity()]
        folder.store(name, {path: (staging.root / path).read() for path in present}, record.details)
    for name in sorted(_parts(staging), key=_MANIFEST_RECORD.__ne__):
        staging.discard(name)


def _serves_as_it_is(order: _Order, root: Location) -> bool:
    """Return whether a set of format 1 is whole, and is the one that was asked for."""
    given = order.settings.model_dump(mode="json", exclude_unset=True)
    try:
        open_simulated_set(root)
    except InputError:
        return False
    return was_made_by(root, order.protocol, given, {item.name: item.format_1_key for item in order.items})


def simulate(run: Run, settings: SimulateSettings, selection: Selection | None, root: Location) -> bool:
    """Bring the set in `root` up to date, and return whether it can be used now."""
    protocol, entries = load_protocol(settings.protocol), _template_entries(settings, selection)
    _require_trainable(protocol, settings)
    folder, items = run.folder(root), [entry for entry in entries if isinstance(entry, Item)]
    run.contents.learn({file: identity for item in items for file, identity in item.inputs.items()})
    template_keys = {
        item.name: digest(item.settings, run.contents.fingerprints(item.inputs)) if item.inputs else item.settings
        for item in items
    }
    order, staging = _Order(protocol, settings, entries, template_keys), root / f"{OWN_FOLDER}/replacement"
    is_of_format_1 = _is_finished(folder) and folder.records[_MANIFEST_RECORD].details["format_1_key"] is not None
    if is_of_format_1 and _serves_as_it_is(order, root):
        run.note_stage("simulate", "reused", "")
        return True
    if _is_finished(folder) and order.is_in(folder):
        return _build(run, order, root, grows=True)
    is_staged = _is_finished(OwnedFolder(staging)) and order.is_in(OwnedFolder(staging))
    if not _is_finished(folder) and not is_staged:
        return _build(run, order, root, grows=False)
    if not settings.overwrite:
        difference = "with other settings or templates"
        if is_of_format_1:
            difference = "of an earlier release's simulator, which can be used but not changed, mended or enlarged"
        raise InputError(f"{root} holds {_WHAT} {difference}; give --overwrite, or another OUT")
    paths = [path for start in range(0, settings.samples, SHARD) for path in shard_paths(start)]
    folder.require_free([*paths, *METADATA, *(path for item in items for path in item.outputs)], _parts(folder))
    if run.rehearsing:
        run.note_stage("simulate", "planned", f"the set in {root} is replaced once the new one is complete")
    is_complete = _build(run, order, staging, grows=is_staged)
    run.coverage.folders = run.coverage.folders - {staging} | {root}
    if is_complete and not run.rehearsing:
        _move(run.folder(staging), folder)
    return is_complete and not run.rehearsing
