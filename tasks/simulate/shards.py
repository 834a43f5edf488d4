"""The files of a simulated set: its shards of samples, and the metadata that make them a zarr store."""

from dataclasses import asdict
from typing import Any

import numpy as np

from infra.arrays import NewGroup
from infra.records import digest
from infra.storage import json_bytes
from models.physics.echoes import stays_distorted
from tasks.runner.items import Item, Product
from tasks.simulate.samples import ORIGIN, Generator
from tasks.simulated_set import FORMAT, MANIFEST, SHARD, STORE
from tasks.synthesis.scanner import LABELS, Sample, parameter_names

PICTURE = "samples.jpg"
ARRAYS = ("kspace", *LABELS, "parameters")
METADATA = tuple(f"{STORE}/{folder}zarr.json" for folder in ("", *(f"{name}/" for name in ARRAYS)))


def _parameter_names(generator: Generator) -> list[str]:
    return [*parameter_names(generator.protocol, generator.settings.nonidealities), *ORIGIN]


def _empty_store(generator: Generator, samples: int, attributes: dict[str, Any]) -> tuple[NewGroup, dict[str, Any]]:
    protocol, group = generator.protocol, NewGroup(attributes)
    layouts = {
        "kspace": ((len(protocol.trains), *protocol.matrix), "complex64"),
        **{name: (protocol.matrix, "bool" if name == "brain" else "float16") for name in LABELS},
        "parameters": ((len(_parameter_names(generator)),), "float32"),
    }
    return group, {name: group.add(name, (samples, *shape), dtype, SHARD) for name, (shape, dtype) in layouts.items()}


def _picture(generator: Generator, samples: list[Sample]) -> bytes:
    from tasks.pictures.drawing import sheet
    from tasks.pictures.moled import moled_row

    maps = [{name: sample.labels[name].astype(float) for name in ("t2", "t2star")} for sample in samples]
    spacing = generator.protocol.spacing_mm
    return sheet([moled_row(sample.kspace, each, spacing) for sample, each in zip(samples, maps, strict=True)])


def shard_paths(start: int) -> list[str]:
    """Return the files of the shard that starts at a sample."""
    further_axes = {"kspace": 3, "parameters": 1}
    chunks = [f"{STORE}/{name}/c/{start // SHARD}" + "/0" * further_axes.get(name, 2) for name in ARRAYS]
    return chunks if start else [*chunks, PICTURE]


def simulate_shard(generator: Generator, item: Item[range]) -> Product:
    """Simulate the samples of one shard. The first shard also shows three of them in the report."""
    indices, names = item.job, _parameter_names(generator)
    samples = [generator.sample(index) for index in indices]
    values = {name: [sample.labels[name] for sample in samples] for name in LABELS} | {
        "kspace": [sample.kspace for sample in samples],
        "parameters": [np.array([sample.parameters[name] for name in names]) for sample in samples],
    }
    group, arrays = _empty_store(generator, indices.stop, {})
    for name, array in arrays.items():
        array[indices.start :] = np.stack(values[name])
    files = {path: content for path, content in group.files(STORE).items() if path not in METADATA}
    if indices.start:
        return Product(files, facts={"samples": len(indices)})
    files[PICTURE] = _picture(generator, samples[:3])
    return Product(files, facts={"samples": len(indices)}, exhibits={PICTURE: "Simulated samples"}, optional=[PICTURE])


def index_files(generator: Generator, key: str, samples: int, described: dict[str, Any]) -> dict[str, bytes]:
    """Return the store's metadata, and last the manifest, which holds `described` too."""
    geometry = "distorted" if stays_distorted(generator.protocol) else "undistorted"
    attributes = {"key": key, "parameters": _parameter_names(generator), "label_geometry": geometry}
    manifest = {
        "format": FORMAT,
        "key": digest(key, samples),
        "samples": samples,
        "templates": [asdict(template) for template in generator.templates],
        "protocol": asdict(generator.protocol),
    }
    return _empty_store(generator, samples, attributes)[0].files(STORE) | {MANIFEST: json_bytes(manifest | described)}
