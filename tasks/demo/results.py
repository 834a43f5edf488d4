"""The demo's scores and its picture, from the files that the run wrote."""

import io

import numpy as np
import torch
from cmcrameri import cm
from matplotlib.figure import Figure

from infra.nifti import read_image
from infra.storage import Location
from models.kspace import to_kspace
from models.mapping.separation import fit_echoes
from models.metrics import map_errors, psnr
from models.physics.protocol import Protocol

RECON_SLICE, MOLED_SLICE = 28, 1


def _picture(rows: list[list[tuple[str, np.ndarray, float | None]]]) -> bytes:
    """Each panel is a title, a slice, and the top of its grey scale or None for a map."""
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle("quickmri demo: a synthetic subject that was left out of training")
    for axes, panels in zip(figure.subplots(len(rows), len(rows[0])), rows, strict=True):
        for axis, (title, plane, top) in zip(axes, panels, strict=True):
            shown = axis.imshow(plane.T, cmap="gray" if top else cm.navia, vmin=0, vmax=top or 120, origin="lower")
            axis.set_title(title)
            axis.set_axis_off()
    figure.colorbar(shown, ax=axes[-1], label="T2* (ms)", shrink=0.8)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=80)
    return content.getvalue()


def present(out: Location, cohort: Location, label: str, protocol: Protocol) -> tuple[list[str], bytes, bool]:
    """Return the table of scores, a PNG picture, and whether both results beat their baselines."""
    stem = f"sub-{label}/anat/sub-{label}"

    def read(root: Location, name: str) -> np.ndarray:
        return read_image(root / f"{name}.nii.gz")[0]

    t1w, fast = (read(cohort, f"test/{stem}_{name}") for name in ("T1w", "acq-fast_T2w"))
    recon, t2w, brain = (
        read(out, f"{stem}_acq-fast_desc-recon_T2w"),
        read(cohort, "truth/T2w"),
        read(cohort, "truth/brain") > 0,
    )
    decibels = [psnr(image, t2w, brain) for image in (fast, recon)]

    magnitude, phase = (read(cohort, f"test/{stem}_acq-moled_part-{part}_T2starw") for part in ("mag", "phase"))
    kspace = to_kspace(np.moveaxis(magnitude * np.exp(1j * phase), -1, 0)[:, None])
    mapped, truth = read(out, f"{stem}_acq-moled_desc-recon_T2starmap"), read(cohort, "truth/T2starmap")
    fitted = np.moveaxis(fit_echoes(torch.from_numpy(kspace), protocol)[:, 0].numpy(), 0, -1)
    inside = read(cohort, "truth/moled-brain") > 0
    errors = [map_errors(each.T, truth.T, inside.T)["voxel_error"] for each in (fitted, mapped)]

    t2_panels = {f"Fast T2w: {decibels[0]:.1f} dB": fast, f"Result: {decibels[1]:.1f} dB": recon, "Truth": t2w}
    map_panels = {f"Echo fit: {errors[0]:.1%} error": fitted, f"Result: {errors[1]:.1%} error": mapped, "Truth": truth}
    first = [
        ("T1w", t1w[..., RECON_SLICE], 700.0),
        *((name, v[..., RECON_SLICE], 800.0) for name, v in t2_panels.items()),
    ]
    second: list[tuple[str, np.ndarray, float | None]] = [
        ("MOLED scan", magnitude[..., MOLED_SLICE], float(magnitude.max()))
    ]
    second += [(name, 1e3 * (values * inside)[..., MOLED_SLICE], None) for name, values in map_panels.items()]
    table = [
        f"T2w from 1/8 of k-space, PSNR in the brain:  {decibels[1]:5.1f} dB   zero-filling {decibels[0]:.1f} dB",
        f"T2* from one MOLED shot, median error:       {errors[1]:6.1%}     fit to separated echoes {errors[0]:.1%}",
    ]
    return table, _picture([[*first], second]), decibels[1] > decibels[0] and errors[1] < errors[0]
