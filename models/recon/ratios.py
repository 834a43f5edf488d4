"""The under-sampling ratios that one network is trained for."""

import numpy as np

ANY_RATIO = (2.0, 12.0)
FAVOURED_RATIOS = {8.0: 0.5, 4.0: 0.14, 3.0: 0.08}
"""The share of the training steps near each ratio that sites choose most. The other steps spread over all ratios."""
INTERPOLATED_SHARE = 0.1
"""In this share of the steps the grid has up to twice as many voxels as a full scan has lines."""


def draw_ratio(rng: np.random.Generator) -> float:
    """Draw the number of voxels along phase encoding for each measured line."""
    anywhere = np.exp(rng.uniform(*np.log(ANY_RATIO)))
    ratio = rng.choice([*FAVOURED_RATIOS, anywhere], p=[*FAVOURED_RATIOS.values(), 1 - sum(FAVOURED_RATIOS.values())])
    return float(ratio * rng.uniform(0.82, 1.05) * (rng.uniform(1, 2) if rng.random() < INTERPOLATED_SHARE else 1))
