"""Pulseq files beside MRzeroCore, the whole circle with that peer as the scanner, and the Cramer-Rao bound."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from ismrmrd.hdf5 import acquisition_dtype

from benchmarks.measure import main, peer, quickmri, stages
from infra.storage import locate
from models.kspace import fit_matrix, to_image
from models.mapping.slices import map_slices
from models.metrics import map_errors
from models.physics.noise import sample_noise
from models.physics.precision import DEFAULT_REGION, T1, TYPICAL_T2, Region, relative_bounds, t2star_of
from models.physics.protocol import Protocol
from models.physics.signal import Phantom, simulate
from tasks.importing.settings import ImportSettings
from tasks.importing.stage import import_scan
from tasks.methods.bundle import open_bundle
from tasks.protocols.comparison import echo_time_error
from tasks.protocols.exporting import export_pulseq
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.protocols.pulseq.blocks import parse_blocks
from tasks.protocols.settings import ScannerSettings
from tasks.protocols.signals import signal_of
from tasks.synthesis.heads import head_slices
from tasks.synthesis.tissue import pose
from tests.raw_files import RawFile, coil_fields, raw_file
from tests.sequences import WAYS, write_moled

MODELLED_BY_PEER = [way for way in WAYS if way not in ("fat", "slices", "everything")]
"""The peer has neither a chemical shift nor slices."""
GRID, COILS, NOISE = 256, 8, 0.006
FITS = 200


def _written(out: Path, name: str, slices: int) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    (path := out / f"{name}.seq").write_text(export_pulseq(load_protocol(name), ScannerSettings(slices=slices))[0])
    return path


def _kspace(protocol: Protocol, phantom: Phantom) -> np.ndarray:
    """Return (trains, readout, phase), scaled so that its images are in units of M0."""
    trains = zip(protocol.trains, simulate(protocol, phantom), strict=True)
    kspace = np.stack([fit_matrix(train.in_k_order(signal), protocol.matrix) for train, signal in trains])
    return kspace * np.prod(protocol.matrix) / phantom.m0.size


def _white(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal((*shape, 2)) @ np.array([1, 1j])


def signals(out: Path) -> dict[str, Any]:
    """Return the relative difference from the peer's signal for each way of writing one sequence."""
    out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    ranges = {
        "m0": (0.5, 1),
        "t1": (0.6, 2),
        "t2": (0.04, 0.15),
        "t2_prime": (0.03, 0.2),
        "b0": (-30, 30),
        "b1": (0.8, 1.15),
    }
    maps = {name: rng.uniform(*bounds, (32, 32)) for name, bounds in ranges.items()}
    maps["m0"] *= rng.random((32, 32)) < 0.02
    np.savez(out / "spins.npz", allow_pickle=False, **maps)
    paths = {way: write_moled(out / f"{way}.seq", **WAYS[way]) for way in MODELLED_BY_PEER}
    peer("peer_scanner.py", 1e-6, out / "spins.npz", *paths.values())
    figures = {}
    for way, path in paths.items():
        # The peer's transverse axes are turned by 90 degrees.
        ours, theirs = signal_of(path, Phantom(**maps), exact=True).ravel(), -1j * np.load(f"{path}.npy").ravel()
        figures[way] = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return figures


def written(out: Path) -> dict[str, Any]:
    """Return each shipped protocol's largest error of echo time in ms, and the cost of the commands."""
    paths = {name: _written(out, name, 30) for name in BUILT_IN_PROTOCOLS}
    errors = {
        name: 1e3 * echo_time_error(load_protocol(name), load_protocol(str(path))) for name, path in paths.items()
    }
    return {
        "echo_time_error_ms": errors,
        "describe": quickmri("protocol", paths["sage-moled"]),
        "compare": quickmri("protocol", paths["sage-moled"], "--compare", *paths, "--plot", out / "bounds.png"),
    }


def circle(out: Path, radius_mm: float = np.inf) -> dict[str, Any]:
    """Return the errors of T2* from the peer's raw file, and from our own simulation of the same head."""
    name, rng = "gre-moled-sage", np.random.default_rng(0)
    protocol, sequence = load_protocol(name), _written(out, name, 1)
    head = pose(rng, head_slices(700, 8, 4, 1)[0], np.ones(2), (GRID, GRID), np.array([220, 220]))
    x, y = np.meshgrid(*[np.linspace(-1, 1, GRID)] * 2, indexing="ij")
    maps = {"m0": head.m0 * ~head.fat, "t1": head.t1, "t2": head.t2, "t2_prime": 1 / np.maximum(head.r2_prime, 1e-3)}
    inside = 110 * np.hypot(x - 0.2, y - 0.1) < radius_mm
    maps["m0"] = maps["m0"] * inside
    maps |= {"b0": 30 * (x * y + 0.5 * y), "b1": 1.05 - 0.2 * (x**2 + y**2)}
    if not Path(f"{sequence}.npy").exists():  # The peer takes minutes.
        np.savez(out / "head.npz", allow_pickle=False, coils=coil_fields(COILS, x.shape), **maps)
        peer("peer_scanner.py", 1e-2, out / "head.npz", sequence)

    blocks = parse_blocks(sequence.read_text())
    adc = blocks[blocks.with_readout[0]].adc
    samples = np.load(f"{sequence}.npy").reshape(-1, int(adc.num_samples), COILS).transpose(0, 2, 1)
    # An ADC that opens one sample late sets odd and even lines about one k-space step apart.
    samples = np.roll(samples, -1, -1) * np.prod(protocol.matrix) / GRID**2
    sigma = sample_noise(protocol, NOISE)[0]
    samples += sigma * np.sqrt(protocol.trains[0].dwell / adc.dwell) * _white(rng, samples.shape)
    (out / "raw.h5").unlink(missing_ok=True)
    heads = np.zeros(len(samples), acquisition_dtype["head"])
    raw = RawFile(raw_file(np.ones((1, 4, 4))).xml, heads, list(samples)).write(out / "raw.h5")
    import_scan(
        locate(raw), locate(out / "cohort"), ImportSettings(protocol=str(sequence), subject="1", overwrite=True)
    )
    stages(out / "maps", cohort=str(out / "cohort"), infer={"model": name, "overwrite": True})
    from_peer = nib.load(out / "maps/sub-1/anat/sub-1_acq-moled_desc-recon_T2starmap.nii.gz").get_fdata()[..., 0]

    kspace = _kspace(protocol, Phantom(**maps))
    with open_bundle(name).model() as model:
        from_own = map_slices(model, (kspace + sigma * _white(rng, kspace.shape))[None].astype(np.complex64))[0][0, 0]
    truth, brain = (each[None, ::2, ::2] for each in (1 / (1 / head.t2 + head.r2_prime), head.brain & inside))
    return {"peer": map_errors(from_peer[None], truth, brain), "own": map_errors(from_own[None], truth, brain)}


def small_circle(out: Path) -> dict[str, Any]:
    """Return the errors of `circle` for a disc of 50 mm that is cut from the head. The peer is then far quicker."""
    return circle(out, radius_mm=25)


def _fit_scatter(protocol: Protocol, side: int) -> np.ndarray:
    """Return the scatter of log T2 and log T2* over fits of the simulator to `side` x `side` voxels.

    Each fit takes two Gauss-Newton steps from the true values.
    """
    rng, disc = np.random.default_rng(0), np.hypot(*np.ogrid[-128:128, -128:128]) < 40
    region = slice(64 - side // 2, 64 + side - side // 2)

    def voxels(unknowns: np.ndarray) -> np.ndarray:
        t2, t2star, m0 = np.exp(unknowns[:3]) * [TYPICAL_T2, t2star_of(np.array(TYPICAL_T2)), 1]
        phantom = Phantom(m0 * disc, T1, t2, 1 / (1 / t2star - 1 / t2), unknowns[3], 1 + unknowns[4], unknowns[5])
        return (
            np.ascontiguousarray(to_image(_kspace(protocol, phantom))[:, region, region], complex).view(float).ravel()
        )

    jacobian = np.array([(voxels(step) - voxels(-step)) / 0.04 for step in 0.02 * np.eye(6)]).T
    clean, solve = voxels(np.zeros(6)), np.linalg.pinv(jacobian)
    sigma, estimates = sample_noise(protocol, DEFAULT_REGION.noise)[0] / np.sqrt(np.prod(protocol.matrix)), []
    for _ in range(FITS):
        measured = clean + sigma * rng.standard_normal(len(clean))
        estimate = solve @ (measured - clean)
        estimate += solve @ (measured - voxels(estimate))
        estimates.append(estimate[:2])
    return np.std(estimates, 0)


def bound(out: Path) -> dict[str, Any]:
    """Return the scatter of repeated fits in a uniform disc, over the bound for their region."""
    figures = {}
    for name in ("mqmoled", "sage-moled"):
        protocol = load_protocol(name)
        bounds = relative_bounds(
            protocol, np.array([TYPICAL_T2]), Region(6e-3 * protocol.spacing_mm[0], DEFAULT_REGION.noise)
        )
        figures[name] = {
            key: float(scatter / bounds[key][0]) for key, scatter in zip(bounds, _fit_scatter(protocol, 6), strict=True)
        }
    return figures


if __name__ == "__main__":
    main(signals, written, circle, small_circle, bound)
