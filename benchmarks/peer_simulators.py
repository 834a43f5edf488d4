"""One signal from a peer simulator. Runs in the peers' own environment: PEER SEQ PHANTOM.npz OUT.npy."""

import sys
import time

import numpy as np

FIELD_OF_VIEW = 0.22


def _points(path: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    maps = dict(np.load(path))
    present = maps["m0"] > 0
    plane = (np.argwhere(present) - len(present) // 2) * FIELD_OF_VIEW / len(present)
    return np.pad(plane, ((0, 0), (0, 1))), {name: values[present] for name, values in maps.items()}


def blochsimulator(sequence: str, phantom: str) -> tuple[np.ndarray, float]:
    from blochsimulator import BlochSimulator
    from blochsimulator.phantom import Phantom
    from blochsimulator.sequence import load_pulseq

    positions, spins = _points(phantom)
    program = load_pulseq(sequence)
    head = Phantom(
        shape=(len(positions),),
        fov=(FIELD_OF_VIEW,),
        positions_m=positions,
        t1_map=spins["t1"].astype(float),
        t2_map=spins["t2"].astype(float),
        pd_map=spins["m0"].astype(float),
        df_map=spins["b0"].astype(float),
        tx_sensitivity_map=spins["b1"].astype(complex),
    )
    start = time.process_time()
    result = BlochSimulator(use_parallel=False, num_threads=1).simulate_sequence(program, head)
    return np.asarray(result.signal), time.process_time() - start


def mrzero(sequence: str, phantom: str) -> tuple[np.ndarray, float]:
    """Isochromats, one per voxel, which is its faster engine here."""
    import MRzeroCore
    import torch

    torch.set_num_threads(1)
    positions, spins = _points(phantom)
    program = MRzeroCore.Sequence.import_file(sequence)
    maps = {name.upper(): spins[name].tolist() for name in ("t1", "t2", "b0", "b1")}
    head = MRzeroCore.CustomVoxelPhantom(
        positions.tolist(), spins["m0"].tolist(), T2dash=1e6, D=0.0, voxel_size=1e-9, voxel_shape="box", **maps
    ).build()
    head.size = torch.ones(3)
    start = time.process_time()
    signal = MRzeroCore.isochromat_sim(program, head, spin_count=1, print_progress=False)
    return signal.numpy(), time.process_time() - start


if __name__ == "__main__":
    signal, seconds = {"blochsimulator": blochsimulator, "mrzero": mrzero}[sys.argv[1]](*sys.argv[2:4])
    np.save(sys.argv[4], signal)
    print(seconds)
