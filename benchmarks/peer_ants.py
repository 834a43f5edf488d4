"""The five steps in ANTsPy, in the peers' environment: exam T1 T2 OUT, or restore NOISY BIASED MASK OUT."""

import json
import sys
import time

import ants
import nibabel as nib
import numpy as np

_LPS = np.diag([-1.0, -1, 1, 1])


def _rigid(t1: ants.ANTsImage, t2: ants.ANTsImage, out: str) -> tuple[list[str], list[list[float]]]:
    """ANTs' transform files, and the matrix from T2w to T1w world points in RAS."""
    files = ants.registration(t2, t1, "Rigid", outprefix=f"{out}/rigid")["fwdtransforms"]
    transform = ants.read_transform(files[0])
    origin = np.array(transform.apply_to_point((0, 0, 0)))
    matrix = np.eye(4)
    matrix[:3] = np.column_stack(
        [*(np.array(transform.apply_to_point(tuple(100 * axis))) / 100 - origin / 100 for axis in np.eye(3)), origin]
    )
    return files, (_LPS @ matrix @ _LPS).tolist()


def exam(t1_path: str, t2_path: str, out: str) -> dict[str, object]:
    from deepbet import BrainExtraction

    seconds: dict[str, float] = {}

    def finished(step: str) -> None:
        seconds[step] = time.process_time() - sum(seconds.values())

    finished("start")
    nib.save(BrainExtraction(no_gpu=True).run(t1_path)[1], f"{out}/t1-mask.nii")
    finished("brain_extraction")
    t1, t2 = (ants.denoise_image(ants.image_read(path), p=1, r=2) for path in (t1_path, t2_path))
    finished("denoise")
    files, matrix = _rigid(t1, t2, out)
    finished("registration")
    mask = ants.apply_transforms(t2, ants.image_read(f"{out}/t1-mask.nii"), files, "linear") > 0.5
    t1 = ants.apply_transforms(t2, t1, files, "lanczosWindowedSinc")
    finished("resampling")
    corrected = [ants.n4_bias_field_correction(image, mask * (image > 0)) for image in (t1, t2)]
    finished("n4")
    for name, image in zip(("T1w", "T2w", "mask"), (*corrected, mask), strict=True):
        ants.image_write(image / float(image.max()), f"{out}/{name}.nii.gz")
    finished("writing")
    return {"core_seconds": seconds, "T2w_to_T1w": matrix}


def restore(noisy: str, biased: str, mask: str, out: str) -> dict[str, object]:
    ants.image_write(ants.denoise_image(ants.image_read(noisy), p=1, r=2), f"{out}/denoised.nii")
    field = ants.n4_bias_field_correction(ants.image_read(biased), ants.image_read(mask), return_bias_field=True)
    ants.image_write(field, f"{out}/field.nii")
    return {}


if __name__ == "__main__":
    print(json.dumps((exam if sys.argv[1] == "exam" else restore)(*sys.argv[2:])))
