"""Finding the DICOM series that a result was made from. Only its voxels can prove that, since a cohort names nobody."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from infra.dicom.converter import Converted, convert, polar_parts, stacked
from infra.dicom.series import Series
from infra.errors import InputError
from infra.fingerprints import content_fingerprint
from infra.nifti import make_image
from tasks.cohort.volumes import Volume

TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""It turns NIfTI's RAS into DICOM's LPS, and back."""
NEAR_MM = 10
"""A result on a finer grid than its source has its centre at most half a coarse voxel away."""
SAME_VOXELS = 0.9999
"""Converters scale and round differently, so two conversions of a series correlate at least this well."""


@dataclass(frozen=True)
class Evidence:
    """What is known of the scan behind a result."""

    fingerprint: str
    """That of its file. It settles the matter for a scan that `import` wrote, wherever the cohort is by now."""
    read: Callable[[], Volume]
    """It reads the scan from the cohort, which is needed if another converter wrote it."""


def _could_be_source(series: Series, result: Volume) -> bool:
    if not series.is_one_stack or series.first.text("Manufacturer") == "quickmri":
        return False
    frame, affine = series.first, TO_LPS @ result.affine
    if np.abs(frame.directions @ affine[:3, :3] / result.spacing).max(1).min() < 0.999:
        return False
    corner = np.mean([each.position for each in series.slices], axis=0)
    centre = corner + (np.array(frame.shape) - 1) / 2 * frame.pixel_mm @ frame.directions[:2]
    middle = affine[:3] @ [*(np.array(result.voxels.shape) - 1) / 2, 1]
    return series.is_mosaic or bool(np.linalg.norm(centre - middle) < NEAR_MM)


def _magnitudes(series: Series) -> list[Converted]:
    return convert(series, series.echoes()) if series.echoes() else polar_parts(series)[0]


def _fingerprints(echoes: Sequence[Converted]) -> Iterator[str]:
    """Yield the fingerprint of each file that `import` can make of these echoes."""
    for echo in echoes:
        yield content_fingerprint(echo.image().to_bytes())
    yield content_fingerprint(make_image(stacked([echo.values for echo in echoes]), echoes[0].geometry).to_bytes())


def _holds(echo: Converted, scan: Volume) -> bool:
    for shot in np.moveaxis(echo.values.reshape(*echo.stored.shape[:3], -1), 3, 0):
        own = Volume(shot, np.array(echo.geometry.affine)).viewed_like(scan.affine)
        is_in_place = own.voxels.shape == scan.voxels.shape and np.allclose(own.affine, scan.affine, atol=0.05)
        if is_in_place and shot.std() and np.corrcoef(own.voxels.ravel(), scan.voxels.ravel())[0, 1] >= SAME_VOXELS:
            return True
    return False


def source_of(result: Volume, evidence: Evidence, all_series: Sequence[Series]) -> Series:
    """Return the one series that lies where the result does, and that holds the voxels of the result's scan."""
    candidates, damaged = [], []
    for series in (each for each in all_series if _could_be_source(each, result)):
        try:
            candidates += [(series, echoes)] if (echoes := _magnitudes(series)) else []
        except InputError as error:
            damaged.append(f"; {series.name} lies there, but {error}")
    own = [series for series, echoes in candidates if evidence.fingerprint in _fingerprints(echoes)]
    if candidates and not own:
        scan = evidence.read()
        own = [series for series, echoes in candidates if any(_holds(echo, scan) for echo in echoes)]
    if not own:
        cause = "those in its place hold other voxels" if candidates else "no readable series lies where it does"
        raise InputError(f"--source does not hold the scan that it was made from: {cause}{''.join(damaged)}")
    if len({(series.patient, series.study) for series in own}) > 1:
        raise InputError("--source holds its scan in several studies, so it is unclear whose it is; give one of them")
    return own[0]
