"""The simulation stage: templates, then shards of samples, then the manifest."""

from dataclasses import asdict, replace
from typing import Any, Literal

from infra.arrays import Arrays, add_array, create_group
from infra.errors import InputError
from infra.records import Record, digest, read_records
from infra.storage import Location, size_of
from models.physics.echoes import main_echoes, stays_distorted
from models.physics.protocol import Protocol
from tasks.cohort.pairing import template_scans
from tasks.cohort.scans import Cohort, files_of
from tasks.protocols.loading import load_protocol
from tasks.report import methods
from tasks.runner import Item, Run, Stage
from tasks.simulate.samples import ARRAYS, ORIGIN, Generator, Shard
from tasks.simulate.settings import SimulateSettings
from tasks.simulate.templates import Source, WriteTemplate
from tasks.simulated_set import FORMAT, MANIFEST, SHARD, STORE, Template
from tasks.synthesis.scanner import LABELS, parameter_names

VERSION = 1
VALIDATION_SHARE = 0.1
DEFAULT_HEADS = 8
PICTURE = "samples.jpg"
_DRAWN = {"lesion_share", "phantom_share", "vary_contrast", "seed", "nonidealities"}


def _template_items(run: Run, settings: SimulateSettings, cohort: Cohort | None) -> list[Item[Source]]:
    seeds = [settings.seed * 1000 + number for number in range(settings.heads or (0 if cohort else DEFAULT_HEADS))]
    items = [Item(f"head-{n:03}", Source("built-in", seed=s), digest(VERSION, s)) for n, s in enumerate(seeds)]
    times = settings.echo_times_ms and (settings.echo_times_ms[0] / 1e3, settings.echo_times_ms[1] / 1e3)
    for exam in cohort.exams if cohort else ():
        with run.examining("templates", exam):
            route, scans = template_scans(exam)
            inputs = files_of(*scans)
            key = digest(VERSION, route, list(inputs.values()), times)
            items.append(
                Item(exam.name, Source(route, scans, echo_times=times), key, inputs, exam.subject, exam.session)
            )
    return items


def _templates(run: Run, settings: SimulateSettings, cohort: Cohort | None, root: Location) -> tuple[Template, ...]:
    """Whole subjects are held out for validation, wherever there are at least two."""
    items = _template_items(run, settings, cohort)
    stage = Stage("templates", WriteTemplate(root), "ray", root, run.records_for("templates", root))
    records = run.execute(stage, items)
    owners = {item.name: item.subject or item.name for item in items if item.name in records}
    subjects = sorted(set(owners.values()), key=digest)
    held_out = subjects[: max(1, round(VALIDATION_SHARE * len(subjects)))] if len(subjects) > 1 else []
    return tuple(
        Template(name, owner, records[name].key, records[name].figures.get("slices", 0), owner in held_out)
        for name, owner in owners.items()
    )


def _prepare_store(generator: Generator, key: str, samples: int) -> Literal["kept", "new"]:
    """Make the arrays, or lengthen those that the same settings made."""
    location, protocol = generator.root / STORE, generator.protocol
    if all((location / f"{folder}zarr.json").identity() for folder in ("", *(f"{name}/" for name in ARRAYS))):
        store = Arrays(location)
        if store.attributes["key"] == key:
            for array in map(store.array, ARRAYS):
                if array.shape[0] != samples:
                    array.resize((samples, *array.shape[1:]))
            return "kept"
    names = [*parameter_names(protocol, generator.settings.nonidealities), *ORIGIN]
    geometry = "distorted" if stays_distorted(protocol) else "undistorted"
    group = create_group(location, {"key": key, "parameters": names, "label_geometry": geometry})
    add_array(group, "kspace", (samples, len(protocol.trains), *protocol.matrix), "complex64", SHARD)
    for name in LABELS:
        add_array(group, name, (samples, *protocol.matrix), "bool" if name == "brain" else "float16", SHARD)
    add_array(group, "parameters", (samples, len(names)), "float32", SHARD)
    return "new"


def _shard_item(key: str, start: int, stop: int) -> Item[Shard]:
    return Item(f"shard-{start // SHARD:06}", Shard(start, stop, kept=0), digest(key, start, stop))


def _shard_items(run: Run, stage: Stage[Shard], key: str, samples: int) -> list[Item[Shard]]:
    """A set only grows: what the same settings made before is kept, part shards included."""
    earlier = []
    for name, record in read_records(stage.records).items():
        start = int(name.removeprefix("shard-")) * SHARD
        if (item := _shard_item(key, start, start + record.figures["samples"])).key == record.key:
            earlier.append(item)
    samples = max([samples, *(item.job.stop for item in earlier)])
    partial = [item for item in earlier if item.job.stop - item.job.start < SHARD]
    damaged = run.plan(stage, partial)[1]
    kept = {item.job.start: item.job.stop - item.job.start for item in partial if item.name not in damaged}
    items = [_shard_item(key, start, min(start + SHARD, samples)) for start in range(0, samples, SHARD)]
    return [replace(item, job=replace(item.job, kept=kept.get(item.job.start, 0))) for item in items]


def _manifest(generator: Generator, key: str, samples: int, records: dict[str, Record]) -> dict[str, Any]:
    outputs = (output for _, record in sorted(records.items()) for output in record.outputs.items())
    return {
        "format": FORMAT,
        "key": digest(key, samples),
        "samples": samples,
        "settings": generator.settings.model_dump(mode="json", include=_DRAWN),
        "templates": [asdict(template) for template in generator.templates],
        "protocol": asdict(generator.protocol),
        "files": {path.removeprefix(f"{STORE}/"): str(size_of(identity)) for path, identity in outputs},
    }


def _picture(store: Arrays, protocol: Protocol) -> bytes:
    from tasks.pictures.drawing import sheet
    from tasks.pictures.moled import moled_row

    scans = enumerate(store.read("kspace", slice(3)))
    return sheet(
        [
            moled_row(k, {name: store.read(name, n).astype(float) for name in ("t2", "t2star")}, protocol.spacing_mm)
            for n, k in scans
        ]
    )


def _require_trainable(protocol: Protocol, settings: SimulateSettings) -> None:
    if not main_echoes(protocol):
        raise InputError(f"{settings.protocol}: no pulse's echo falls within a train; see `quickmri protocol`")
    if settings.nonidealities.repetition_s[0] <= protocol.trains[-1].end - protocol.pulses[0].time:
        raise InputError("repetition_s is shorter than the sequence")


def simulate(run: Run, settings: SimulateSettings, cohort: Cohort | None, root: Location) -> bool:
    """Returns whether the set is complete."""
    protocol = load_protocol(settings.protocol)
    _require_trainable(protocol, settings)
    if not (templates := _templates(run, settings, cohort, root)):
        return False
    generator = Generator(root, protocol, settings, templates)
    drawn = settings.model_dump(mode="json", include=_DRAWN)
    key = digest(VERSION, asdict(protocol), drawn, [asdict(template) for template in templates])
    stage = Stage("simulate", generator, "ray", root, run.records_for("simulate", root))
    items = _shard_items(run, stage, key, settings.samples)
    if run.options.dry_run:
        return bool(run.execute(stage, items))
    samples = items[-1].job.stop
    if run.plan(stage, items)[1]:
        (root / MANIFEST).delete()
        (root / PICTURE).delete()
    if _prepare_store(generator, key, samples) == "new":
        items = _shard_items(run, stage, key, samples)  # No part shard is left to build on.
    records = run.execute(stage, items)
    if len(records) < len(items):
        return False
    if not (root / PICTURE).identity():
        (root / PICTURE).write(_picture(Arrays(root / STORE), protocol))
    run.describe(methods.simulation(protocol.name, samples, len(templates)))
    run.exhibit("Simulated samples", root / PICTURE)
    (root / MANIFEST).write_json(_manifest(generator, key, samples, records))
    return True
