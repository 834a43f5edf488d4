"""The pictures of a MOLED scan and its maps."""

from collections.abc import Mapping, Sequence

import numpy as np

from infra.nifti import Header
from models.kspace import to_image
from models.physics.echoes import MAP_NAMES, main_echoes
from models.physics.protocol import Protocol
from tasks.cohort.volumes import Volume
from tasks.derivatives import ResultImage
from tasks.pictures.drawing import Panel
from tasks.pictures.skin import under_the_skin
from tasks.pictures.stack import Layer, stack_picture

MAP_TOPS_MS = {"t2": 200, "t2star": 120}
RING_SAMPLES = 7


def _log_power(kspace: np.ndarray) -> np.ndarray:
    return np.asarray(np.log1p(np.abs(kspace) / max(np.median(np.abs(kspace)), 1e-30)))


def time_layer(ending: str, seconds: np.ndarray) -> Layer | None:
    """Return the layer of a relaxation map or of its uncertainty, given an ending such as `desc-recon_T2map`."""
    description, _, suffix = ending.partition("_")
    if (name := suffix.removesuffix("map").lower()) not in MAP_TOPS_MS:
        return None
    if description == "desc-recon":
        return Layer(MAP_NAMES[name], 1e3 * seconds, MAP_TOPS_MS[name], "map", "ms")
    return Layer(
        f"{MAP_NAMES[name]} uncertainty", 1e3 * seconds, MAP_TOPS_MS[name] / 4, "map", "ms", "Half the 90% interval."
    )


def _echo_layer(kspace: np.ndarray, title: str, found: np.ndarray, expected: np.ndarray) -> Layer:
    """Mark the echoes on one train's k-space, which has the shape (slices, readout, phase)."""
    power = np.moveaxis(_log_power(kspace), 0, -1).repeat(2, 0).repeat(2, 1)
    colours = np.repeat((power / max(power.max(), 1e-30))[..., None], 3, axis=-1)
    x, y = np.ix_(*((np.arange(2 * size) - 0.5) / 2 - size // 2 for size in kspace.shape[1:]))
    for read, phase in expected:
        colours[np.abs(np.hypot(x - read, y - phase) - RING_SAMPLES) < 0.45] = 0.2, 0.8, 1
    for read, phase in found:
        distances = np.broadcast_arrays(np.abs(x - read), np.abs(y - phase))
        colours[(np.min(distances, axis=0) < 0.5) & (np.max(distances, axis=0) < 3)] = 1, 0.3, 0.1
    note = (
        "Blue rings: where the protocol puts the echoes. Red crosses: where they were found. Readout runs rightwards."
    )
    return Layer(title, colours, style="colour", note=note, is_anatomy=False)


def moled_picture(
    results: Mapping[str, ResultImage],
    images: np.ndarray,
    header: Header,
    kspace: np.ndarray,
    protocol: Protocol,
    found: np.ndarray,
) -> bytes:
    """Draw every slice of a scan, of its k-space and of its results, which are given by their endings.

    `images` has the shape (slices, trains, i, j), and `kspace` (slices, trains, readout, phase). `found` holds the
    place of each main echo, in samples from the centre.
    """
    magnitude = np.abs(images[:, 0]).transpose(1, 2, 0)
    volumes = {ending: np.asarray(result.image.dataobj) for ending, result in results.items()}
    layers = [layer for ending, voxels in volumes.items() if (layer := time_layer(ending, voxels))]
    layers.append(
        Layer("Scan", magnitude, float(np.percentile(magnitude, 99.5)), note="Overlapping echoes make its stripes.")
    )
    if (valid := volumes.get("desc-valid_mask", volumes.get("label-T2_desc-valid_mask"))) is not None:
        layers.append(
            Layer("Valid range", valid, style="outline", note="Outside it, the protocol cannot measure the values.")
        )
    expected = np.array([echo.position for echo in main_echoes(protocol)])
    for train in range(trains := kspace.shape[1]):
        own = [echo.train == train for echo in main_echoes(protocol)]
        layers.append(
            _echo_layer(
                kspace[:, train], "k-space" + f" of train {train + 1}" * (trains > 1), found[own], expected[own]
            )
        )
    return stack_picture(layers, under_the_skin(Volume(magnitude, header.affine), 2), header.affine, 2, header.oriented)


def moled_row(kspace: np.ndarray, maps: Mapping[str, np.ndarray], spacing: Sequence[float]) -> list[Panel]:
    """Return the panels of one simulated slice: its first train's k-space and image, and its maps.

    The maps are in seconds, under titles such as `t2` or `t2star error`.
    """
    image, power, aspect = np.abs(to_image(kspace[0])), _log_power(kspace[0]), spacing[1] / spacing[0]
    shown = under_the_skin(Volume(image[..., None], np.diag([*spacing, 4, 1])), 2)[..., 0]
    panels = [
        Panel("k-space", power, power.max()),
        Panel("Scan", image * shown, np.percentile(image, 99.5), aspect=aspect),
    ]
    for label, seconds in maps.items():
        name, _, kind = label.partition(" ")
        top = MAP_TOPS_MS[name] / (2 if kind in ("uncertainty", "error") else 1)
        panels.append(Panel(f"{MAP_NAMES[name]} {kind}", 1e3 * seconds * shown, top, "ms", aspect=aspect))
    return panels
