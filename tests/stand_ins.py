"""Instant stand-ins for the mathematics, so that tests of who owns a file can run hundreds of real commands."""

import zlib
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import pytest

from infra.errors import InputError
from infra.executors import inline
from infra.storage import locate
from tasks.derivatives import ResultImage, derivative_product
from tasks.quality import Judgement
from tasks.runner.engines import Engines
from tasks.runner.items import Product
from tasks.settings import SHIPPED_BUNDLES
from tasks.simulate.shards import shard_paths
from tasks.trainer.result import TrainingResult, TrainingSummary, write_result
from tests.cohorts import anat, load

BROKEN, ODD = b"broken", b"odd"


def add_scan(cohort, label, content):
    anat(cohort, label, "acq-moled_T2w.nii").write(content)


def result_file(out, label):
    return anat(out, label, "acq-moled_desc-recon_T2map.nii.gz")


def value_for(content, model_key):
    return zlib.crc32(content + model_key.encode()) % 2**24


def stored_value(out, label):
    return load(result_file(out, label)).get_fdata().item()


def other_model(folder):
    """Return a model that gives the same kind of result as se-moled."""
    shipped = locate(SHIPPED_BUNDLES["se-moled"])
    (folder / "weights.safetensors").write((shipped / "weights.safetensors").read())
    (folder / "bundle.json").write_json((shipped / "bundle.json").read_json() | {"normalisation": "another"})
    return folder.url


def _infer(bundle, link, item):
    source = item.scans[0].location
    if (content := source.read()).startswith(BROKEN):
        raise InputError(f"{source}: not an image")
    image = nib.Nifti1Image(np.full((1, 1, 1), value_for(content, bundle.key), np.float32), np.eye(4))
    images = {ending: ResultImage(image, bundle.provenance) for ending in bundle.method.result_endings(bundle.card)}
    judgement = Judgement(doubts=[f"{source} looks odd"] if content.startswith(ODD) else [])
    return derivative_product(item, link, images, judgement, (next(iter(images)), b"picture"))


def _template(item):
    if item.scans and item.scans[0].location.read().startswith(BROKEN):
        raise InputError("not an image")
    return Product({f"templates/{item.name}.zarr/zarr.json": item.settings.encode()}, facts={"slices": 1})


def _shard(generator, item):
    content = f"seed {generator.settings.seed}, {item.job}".encode()
    return Product(dict.fromkeys(shard_paths(item.job.start), content), facts={"samples": len(item.job)})


def _train(job, *_):
    steps = job.task.settings.steps
    losses = {"starting_loss": 1, "kept_loss": 0.5}
    summary = TrainingSummary(steps=steps, kept_step=steps, workers=1, seconds=0, scores={}, doubts=[], **losses)
    write_result(job.scratch, result := TrainingResult(f"{steps} steps".encode(), summary, [], b"picture"))
    return result


@contextmanager
def stand_ins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engines, "executor", lambda *_: inline)
        patch.setattr("tasks.infer.stage._infer", _infer)
        patch.setattr("tasks.simulate.stage._write_template", _template)
        patch.setattr("tasks.simulate.stage.simulate_shard", _shard)
        patch.setattr("tasks.train.launch.launch", _train)
        patch.setattr("tasks.trainer.result.curve_files", lambda _: {})
        yield
