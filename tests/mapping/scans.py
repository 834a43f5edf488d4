"""Simulated MOLED scans, and a way to map them as `infer` does."""

import json
from functools import cache

import nibabel as nib
import numpy as np

from infra.storage import locate
from models.kspace import to_image
from tasks.cohort.scans import Scan
from tasks.methods.bundle import open_bundle
from tasks.methods.mapping.result import MoledScan
from tasks.methods.results import apply_model
from tasks.protocols.comparison import suffix_of
from tasks.protocols.loading import load_protocol
from tasks.synthesis.heads import head_slices
from tasks.synthesis.scanner import grid_for, scan
from tasks.synthesis.settings import Nonidealities
from tasks.synthesis.tissue import pose

SAGE = "gre-moled-sage"
CALM = {"noise": 0.006, "b0_hz": (-40, 40), "ghost_share": 0, "rotating_share": 0, "translating_share": 0}
CALM |= {"steep_b0_share": 0, "short_repetition_share": 0}
bundle_named = cache(open_bundle)


@cache
def tissue(protocol_name=SAGE):
    grid = grid_for(load_protocol(protocol_name))
    return pose(np.random.default_rng(3), head_slices(700, 8, 4, 1)[0], np.ones(2), grid, np.array([220, 220]))


@cache
def sample(protocol_name=SAGE, seed=0, **scanner):
    return scan(np.random.default_rng(seed), load_protocol(protocol_name), tissue(), Nonidealities(**CALM | scanner))


def voxels(kspace):
    """Return one slice's (trains, readout, phase) k-space as images in the order of a NIfTI file."""
    images = to_image(kspace).transpose(1, 2, 0)[:, :, None]
    return images[..., 0] if len(kspace) == 1 else images


def stored(folder, parts, sidecar, suffix, spacing=(220 / 128, 220 / 128, 4), in_bids=True):
    """Write a scan's files, and return the job that maps it. `parts` is a complex array, or arrays by `part`."""
    (folder / "scan.json").write_text(json.dumps(sidecar))
    scans, sidecars = {}, {locate(folder / "scan.json"): locate(folder / "scan.json").identity()}
    for part, values in (parts if isinstance(parts, dict) else {"": parts}).items():
        nib.save(nib.Nifti1Image(values, np.diag([*spacing, 1])), path := folder / f"scan{part}.nii")
        entities = {"sub": "1", "acq": "moled"} | ({"part": part} if part else {})
        scans[part] = Scan(locate(path), locate(path).identity(), entities, suffix, sidecars, {}, path.name * in_bids)
    return MoledScan(scans, protocol_is_given=False)


def mapped(folder, parts, model=SAGE, sidecar=None, suffix=None, **how):
    bundle = bundle_named(model) if isinstance(model, str) else model
    sidecar = {"MOLEDProtocol": bundle.card.protocol.name} | (sidecar or {})
    return apply_model(bundle, stored(folder, parts, sidecar, suffix or suffix_of(bundle.card.protocol), **how), [])


def values_of(result, ending=None):
    return np.asarray(result.images[ending or next(iter(result.images))].image.dataobj)[:, :, 0]
