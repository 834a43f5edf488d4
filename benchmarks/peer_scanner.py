"""MRzeroCore as a scanner. Runs in the peers' own environment: THRESHOLD PHANTOM.npz SEQ ...

It writes each file's signal as (samples, coils) to SEQ.npy. The phantom may hold `coils`, of shape (coils, x, y).
"""

import sys

import MRzeroCore
import numpy as np
import torch

FIELD_OF_VIEW, THICKNESS = 0.22, 4e-3
SPINS_AT_ONCE = 256


def signal(path: str, maps: dict[str, np.ndarray], threshold: float) -> np.ndarray:
    program = MRzeroCore.Sequence.import_file(path)
    for repetition in program:  # The peer would apply a fat saturation to water.
        if repetition.pulse.usage == MRzeroCore.PulseUsage.FATSAT:
            repetition.pulse.angle = 0 * repetition.pulse.angle
    present, graph, parts = np.argwhere(maps["m0"]), None, []
    coils = maps.get("coils", np.ones((1, *maps["m0"].shape)))
    for chosen in np.array_split(present, -(-len(present) // SPINS_AT_ONCE)):
        x, y = chosen.T
        positions = np.pad((chosen - len(maps["m0"]) // 2) * FIELD_OF_VIEW / len(maps["m0"]), ((0, 0), (0, 1)))
        values = [maps[name][x, y].tolist() for name in ("m0", "t1", "t2", "t2_prime")]
        # Such a voxel is a point in the plane, and gives no signal with over half a cycle across the slice.
        voxel = {"voxel_size": [1e-9, 1e-9, THICKNESS], "voxel_shape": "exact_sinc"}
        fields = {"D": 0.0, "B0": maps["b0"][x, y].tolist(), "B1": maps["b1"][x, y].tolist()}
        spins = MRzeroCore.CustomVoxelPhantom(positions.tolist(), *values, **fields, **voxel).build()
        spins.size, spins.coil_sens = torch.ones(3), torch.tensor(coils[:, x, y], dtype=torch.cfloat)
        spins.nyquist = torch.tensor([1e9, 1e9, 0.5 / THICKNESS])
        if graph is None:
            times = (float(maps[name][maps["m0"] > 0].mean()) for name in ("t1", "t2"))
            sizes = spins.nyquist.tolist(), spins.size.tolist()
            graph = MRzeroCore.compute_graph_ext(
                program, *times, 1e6, 0, 20_000, threshold / 10, *sizes, spins.avg_B1_trig
            )
        parts.append(MRzeroCore.execute_graph(graph, program, spins, threshold, threshold, False).numpy())
    return np.sum(parts, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for sequence in sys.argv[3:]:
        np.save(f"{sequence}.npy", signal(sequence, dict(np.load(sys.argv[2])), float(sys.argv[1])))
    print(len(sys.argv[3:]))
