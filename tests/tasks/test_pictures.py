import io

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from infra.picture_layout import layout_of
from tasks.cohort.volumes import Volume
from tasks.pictures.skin import under_the_skin
from tasks.pictures.stack import MOST_BYTES, Layer, stack_picture


def tiles(picture, title):
    """The slices of one layer, as [slice, row, column]."""
    layout, pixels = layout_of(picture), np.asarray(Image.open(io.BytesIO(picture)).convert("L"))
    (width, height), titles = layout["tile"], [layer["title"] for layer in layout["layers"]]
    grid = pixels.reshape(-1, height, layout["across"], len(titles), width)[:, :, :, titles.index(title)]
    return grid.swapaxes(1, 2).reshape(-1, height, width)[: layout["slices"][1]]


@pytest.mark.parametrize("axes", ["RAS", "LPI", "ALS", "SPL"])
def test_the_patients_right_is_drawn_on_the_left_whatever_the_storage_order(axes):
    voxels = np.zeros((16, 16, 4), np.float32)
    voxels[12:, 12:, 3] = 1  # Right, anterior and superior.
    stored = Volume(voxels, np.diag([1, 1, 4.0, 1])).rearranged(
        nib.orientations.ornt_transform(nib.orientations.axcodes2ornt("RAS"), nib.orientations.axcodes2ornt(axes))
    )
    picture = stack_picture(
        [Layer("a", stored.voxels)], stored.voxels >= 0, stored.affine, int(stored.spacing.argmax())
    )
    drawn = tiles(picture, "a")
    assert layout_of(picture)["sides"] == "RLAP" and drawn[3, :40, :40].min() > 200
    assert drawn[:3].max() < 20 and drawn[3, 80:].max() < 20 and drawn[3, :, 80:].max() < 20


@pytest.mark.parametrize("background", [0, 0.3])
def test_the_cut_keeps_the_brain_and_nothing_of_a_faces_shape(background):
    x, y, z = np.ogrid[-100:101:2, -120:121:2, -100:101:4]
    radius = np.sqrt((x / 0.85) ** 2 + y**2 + z**2)
    nose = (np.abs(x) < 14) & (np.abs(z) < 24) & (y > 0) & (y < 116)
    rng, affine = np.random.default_rng(0), np.diag([2, 2, 4.0, 1])

    def shown(head):
        tissue = head & ~((radius > 78) & (radius < 83))  # The skull is dark.
        return under_the_skin(Volume(np.maximum(tissue, background * rng.rayleigh(0.8, head.shape)), affine), 2)

    plain, with_nose = shown(radius < 90), shown((radius < 90) | nose)
    depth = ndimage.distance_transform_edt((radius < 90) | nose, (2, 2, 4))
    assert with_nose[radius < 76].all() and depth[with_nose].min() > 5
    assert radius[with_nose].max() < radius[plain].max() + 5


def test_a_large_noisy_stack_stays_within_its_size():
    voxels = ndimage.gaussian_filter(np.random.default_rng(0).random((150, 180, 140), np.float32), (0, 1, 1))
    picture = stack_picture([Layer(name, voxels) for name in "abcdef"], voxels > 0, np.eye(4), 2)
    assert len(picture) <= MOST_BYTES and len(tiles(picture, "f")) == 140
