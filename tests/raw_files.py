"""Raw scans of known objects, written with the standard's own record layout and none of the product's code."""

from dataclasses import dataclass, field

import h5py
import ismrmrd
import numpy as np
from ismrmrd.hdf5 import acquisition_dtype

from infra.storage import locate
from tasks.raw_scans.scan import open_scan

PATIENT = "Surname^Name"


def bit(name):
    return 1 << getattr(ismrmrd, f"ACQ_IS_{name}") - 1


def centred_fft(values, axes=(-2, -1)):
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(values, axes), axes=axes, norm="ortho"), axes)


def coil_fields(coils, shape):
    """Gaussian lobes around the slice, each with a phase slope of its own. Their root sum of squares is one."""
    x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    angles = 2 * np.pi * (np.arange(coils)[:, None, None] + 0.4) / coils
    towards = x * np.cos(angles) + y * np.sin(angles)
    fields = np.exp(1.5 * towards + 1j * (angles + 1.5 * (y * np.cos(angles) - x * np.sin(angles))))
    return fields / np.linalg.norm(fields, axis=0)


def lopsided(shape=(3, 40, 48)):
    """An ellipse with a bright corner and a dark bar, which grows brighter from slice to slice."""
    x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape[1:]), indexing="ij")
    plane = (x**2 + y**2 < 0.6) * (0.5 + 0.5 * ((x > 0.1) & (y > 0.2)) - 0.3 * (abs(y + 0.3) < 0.08))
    return plane * np.linspace(0.8, 1, shape[0])[:, None, None]


def _space(name, matrix, extent):
    sizes, extents = ("".join(f"<{a}>{v}</{a}>" for a, v in zip("xyz", each, strict=True)) for each in (matrix, extent))
    return f"<{name}><matrixSize>{sizes}</matrixSize><fieldOfView_mm>{extents}</fieldOfView_mm></{name}>"


@dataclass
class RawFile:
    xml: str
    heads: np.ndarray
    samples: list = field(repr=False)

    def keep(self, wanted):
        numbers = np.arange(len(self.heads))[wanted]
        self.heads, self.samples = self.heads[numbers], [self.samples[number] for number in numbers]
        return self

    def add(self, heads, samples):
        self.heads, self.samples = np.concatenate([self.heads, heads]), [*self.samples, *samples]
        return self

    def write(self, path, group="dataset"):
        rows = np.zeros(len(self.heads), acquisition_dtype)
        rows["head"] = self.heads
        for number, values in enumerate(self.samples):
            rows["head"]["active_channels"][number], rows["head"]["number_of_samples"][number] = values.shape
            rows["data"][number] = np.ascontiguousarray(values, "c8").view("f4").ravel()
            rows["traj"][number] = np.zeros(0, "f4")
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "a") as file:
            file.create_dataset(f"{group}/xml", data=[self.xml.encode()], dtype=h5py.string_dtype("ascii"))
            file.create_dataset(f"{group}/data", data=rows)
        return path


def raw_file(volume, affine=None, coils=4, lines=None, reference=0, noise=0.0, phase_margin=0, mixing=None):
    """Scan [slice, readout, phase] with interleaved slices and twofold readout oversampling.

    `affine` takes (readout, phase, slice) to RAS. `lines` are frequencies, and `reference` counts separate ones.
    """
    rng, (slices, samples, kept) = np.random.default_rng(0), volume.shape
    affine = np.diag([-1, -1, 1, 1]) @ (np.diag([4.0, 4, 5, 1]) if affine is None else affine)
    size, spacing = kept + 2 * phase_margin, np.linalg.norm(affine[:3, :3], axis=0)
    lines = np.arange(size) - size // 2 if lines is None else lines
    fields, mixing = coil_fields(coils, (samples, kept)), np.eye(coils) if mixing is None else mixing
    phase = np.exp(1j * np.add.outer(np.linspace(0, 1.5, samples), np.linspace(-1, 1, kept) ** 2))
    readouts = [(0, 0, bit("NOISE_MEASUREMENT"), np.zeros((coils, 2 * samples)))] * (40 if noise else 0)
    for counter, level in enumerate([*range(0, slices, 2), *range(1, slices, 2)]):
        outline, central = volume[level] > 0, np.arange(reference) - reference // 2
        for content, chosen, flag in (
            (outline, central, bit("PARALLEL_CALIBRATION")),
            (volume[level] * phase, lines, 0),
        ):
            padding = (0, 0), (samples - samples // 2, samples // 2), (phase_margin, phase_margin)
            kspace = centred_fft(np.pad(fields * content, padding))
            readouts += [((counter, level), size // 2 + line, flag, kspace[..., size // 2 + line]) for line in chosen]
    heads = np.zeros(len(readouts), acquisition_dtype["head"])
    heads["center_sample"] = samples
    heads["read_dir"], heads["phase_dir"], heads["slice_dir"] = (affine[:3, :3] / spacing).T
    for head, (place, line, flag, _) in zip(heads, readouts, strict=True):
        counter, level = place or (0, 0)
        head["idx"]["slice"], head["idx"]["kspace_encode_step_1"], head["flags"] = counter, line, flag
        head["position"] = (affine @ [samples // 2, kept // 2, level, 1])[:3]
    xml = (
        '<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">'
        f"<subjectInformation><patientName>{PATIENT}</patientName></subjectInformation><encoding>"
        + _space("encodedSpace", (2 * samples, size, 1), spacing * (2 * samples, size, 1))
        + _space("reconSpace", (samples, kept, 1), spacing * (samples, kept, 0.8))
        + f"<encodingLimits><kspace_encoding_step_1><center>{size // 2}</center></kspace_encoding_step_1>"
        "</encodingLimits><trajectory>cartesian</trajectory></encoding>"
        "<sequenceParameters><TE>90</TE></sequenceParameters></ismrmrdHeader>"
    )
    white = rng.normal(0, noise / 2**0.5, (len(readouts), coils, 2 * samples, 2)) @ [1, 1j]
    return RawFile(xml, heads, list(np.array([values for *_, values in readouts]) + mixing @ white))


def combined(path):
    """Return the root sum of squares of a file as the product reads it, and the scan."""
    with open_scan(locate(str(path))) as scan:
        planes = [scan.read(index).image.root_sum_of_squares(scan.phase.size) for index in range(len(scan))]
        return np.stack(planes)[..., scan.phase.window], scan
