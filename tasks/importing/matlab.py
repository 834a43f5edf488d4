"""k-space in MATLAB files: combined, or raw with `knav` (navigators) and `acs` (calibration lines) beside it."""

import io
import math
import zlib

import numpy as np
from scipy.io import loadmat, whosmat
from scipy.io.matlab import MatReadError

from infra.errors import InputError
from infra.nifti import MAX_VOXELS
from models.kspace import fit_matrix, to_image, to_kspace
from models.mapping.raw import MIN_CALIBRATION_LINES, combined_image, grappa, without_ghost
from models.physics.protocol import Protocol
from tasks.importing.settings import ImportSettings

AXIS_ORDER = "stcrp"
"""k-space is arranged as (slices, trains, coils, readout, phase). `--axes` uses the same letters."""
MAX_MISSING_LINES = 4
"""A scan may have this many lines fewer than the protocol's matrix, which is padded to a multiple of 8."""
MAX_ACCELERATION = 4


def _complex_variables(content: bytes) -> dict[str, np.ndarray]:
    try:
        if sum(math.prod(shape) for _, shape, _ in whosmat(io.BytesIO(content))) > MAX_VOXELS:
            raise InputError(f"it holds more than the limit of {MAX_VOXELS:,} values")
        stored = loadmat(io.BytesIO(content))
    except NotImplementedError:
        raise InputError("a MATLAB 7.3 file; save it again with -v7") from None
    except (MatReadError, ValueError, TypeError, OSError, IndexError, zlib.error):
        raise InputError("not a MATLAB file, or truncated") from None
    if any("ramp" in name.lower() and np.any(values) for name, values in stored.items()):
        raise InputError("it describes ramp sampling, which cannot be handled; regrid the readout first")
    return {
        name: values for name, values in stored.items() if isinstance(values, np.ndarray) and values.dtype.kind == "c"
    }


def _kspace_name(variables: dict[str, np.ndarray], named: str | None) -> str:
    """Return the name of the variable that holds k-space: the one given, a customary one, or the only complex one."""
    names = [name for name in variables if name == named or (not named and name.lower() not in ("knav", "acs"))]
    names = [name for name in names if name.lower() in ("ksp", "kspace")] or names
    if len(names) != 1:
        listed = ", ".join(variables) or "none, and MOLED needs the phase too"
        raise InputError(f"give the k-space with --variable. Its complex variables are: {listed}")
    return names[0]


def _evident_axes(shape: tuple[int, ...], protocol: Protocol, is_raw: bool) -> str:
    """Name the axes by their sizes: readout is the first long axis and phase the second.

    A short axis could be coils, slices or trains. It is taken for coils only if the file is raw.
    """
    long = [axis for axis, size in enumerate(shape) if size >= min(protocol.matrix) - MAX_MISSING_LINES]
    if len(long) == 2 and shape[long[0]] < protocol.matrix[0] <= shape[long[1]]:
        long.reverse()
    if len(long) != 2 or len(shape) > 2 + is_raw:
        raise InputError(
            f"the channel layout of k-space of shape {shape} is not evident; give --axes, such as rpc or rps"
        )
    return "".join("rp"[long.index(axis)] if axis in long else "c" for axis in range(len(shape)))


def _reference_lines(values: np.ndarray | None, name: str, kspace: np.ndarray) -> np.ndarray | None:
    """Arrange navigators or calibration lines as (slices, coils, readout, lines), going by the sizes of k-space."""
    if values is None:
        return None
    slices, _, coils, samples, _ = kspace.shape
    if values.ndim == 3 + (slices > 1) and len(values) == samples and values.shape[3:] == (slices,)[: slices > 1]:
        values = values.reshape(*values.shape[:3], slices)
        if (values.shape[1] == coils) != (values.shape[2] == coils):
            return values.transpose(3, 1, 0, 2) if values.shape[1] == coils else values.transpose(3, 2, 0, 1)
    raise InputError(f"the channel layout of {name}, {values.shape}, is not readout, then coils and lines, then slices")


def _without_oversampling(kspace: np.ndarray, factor: int) -> np.ndarray:
    """Crop the field of view along readout to its central 1 / `factor`."""
    hybrid = to_image(kspace, (-2,))
    return to_kspace(fit_matrix(hybrid, (kspace.shape[-2] // factor, kspace.shape[-1])), (-2,))


def _require_matrix(kspace: np.ndarray, protocol: Protocol, oversampling: int) -> None:
    """Refuse k-space whose filled samples and lines, not counting any zero-padding, are not the protocol's."""
    samples, lines = (np.ptp(np.flatnonzero(kspace.any((0, 1, 2, other)))) + 1 for other in (4, 3))
    expected = protocol.matrix[0] * oversampling
    if not expected - 2 <= samples <= expected:
        factor = samples / protocol.matrix[0]
        advice = (
            f"give --oversampling {factor:g}" if factor.is_integer() else "ramp sampling cannot be handled; regrid it"
        )
        raise InputError(f"its readout has {samples} samples, and {protocol.name} has {protocol.matrix[0]}; {advice}")
    if not protocol.matrix[1] - MAX_MISSING_LINES - MAX_ACCELERATION <= lines <= protocol.matrix[1]:
        raise InputError(f"it spans {lines} lines, and {protocol.name} has {protocol.matrix[1]}")


def _completed_train(kspace: np.ndarray, navigators: np.ndarray | None, calibration: np.ndarray | None) -> np.ndarray:
    """Remove the ghost from one train of shape (coils, readout, phase), and fill its skipped lines with GRAPPA."""
    if len(acquired := np.flatnonzero(kspace.any((0, 1)))) < 2:
        raise InputError("one of its slices or trains is empty")
    if len(steps := np.unique(np.diff(acquired))) > 1 or steps[0] > MAX_ACCELERATION:
        raise InputError(f"its lines are not evenly spaced, at most {MAX_ACCELERATION} apart")
    if len(kspace) > 1 or navigators is not None:
        kspace[..., acquired] = without_ghost(kspace[..., acquired], navigators)
    if steps[0] == 1:
        return kspace
    if calibration is None or len(kspace) < steps[0] or calibration.shape[-1] < MIN_CALIBRATION_LINES:
        raise InputError(
            f"one line in {steps[0]} is filled; GRAPPA needs several coils, and calibration lines in `acs`"
        )
    return grappa(kspace, acquired, without_ghost(calibration, navigators))


def read_matlab(content: bytes, protocol: Protocol, settings: ImportSettings) -> np.ndarray:
    """Return the coil-combined complex images of a MATLAB file, with shape (slices, trains, readout, phase)."""
    variables = _complex_variables(content)
    stored = variables[_kspace_name(variables, settings.variable)]
    if not stored.any() or not all(np.isfinite(values).all() for values in variables.values()):
        raise InputError("its k-space is empty, or not finite")
    axes = settings.axes or _evident_axes(stored.shape, protocol, bool(variables.keys() & {"knav", "acs"}))
    if len(axes) != stored.ndim or len(set(axes)) < len(axes) or not {"r", "p"} <= set(axes):
        raise InputError(f"--axes {axes} does not name each axis of {stored.shape} once, with r and p")
    absent = [axis for axis, name in enumerate(AXIS_ORDER) if name not in axes]
    kspace = np.expand_dims(stored.transpose([axes.index(name) for name in AXIS_ORDER if name in axes]), absent)
    trains = np.array(settings.train_indices(len(protocol.trains)))
    if trains.max() >= kspace.shape[1]:
        raise InputError(f"it has {kspace.shape[1]} echo trains, and train {trains.max() + 1} is needed")
    kspace = kspace[:, trains].astype(complex) / np.abs(stored).max()
    _require_matrix(kspace, protocol, settings.oversampling)
    references = [_reference_lines(variables.get(name), name, kspace) for name in ("knav", "acs")]
    if references[0] is not None and references[0].shape[-1] != 3:
        raise InputError(f"knav holds {references[0].shape[-1]} navigators, where three are needed")
    images = []
    for number, shot in enumerate(kspace):
        navigators, calibration = (None if each is None else each[number].astype(complex) for each in references)
        full = np.stack([_completed_train(train, navigators, calibration) for train in shot])
        images.append(combined_image(list(_without_oversampling(full, settings.oversampling)), protocol.matrix))
    return np.stack(images) * np.abs(stored).max()
