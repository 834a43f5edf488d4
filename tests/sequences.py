"""One SE-MOLED sequence, written in the ways that physicists write for scanners. It does not use quickmri."""

import re
import warnings

import numpy as np
import pypulseq as pp

SYSTEM = pp.Opts(max_grad=60, grad_unit="mT/m", max_slew=180, slew_unit="T/m/s")
WIDTH, THICKNESS, MATRIX = 0.22, 4e-3, 32
STEP = 1 / WIDTH
LINE_TIME = 1e-3
SHIFTS = [(-5, -8), (3, -8), (-6, -8), (4, 12)]


def lobe(axis, area, duration=1e-3):
    return pp.make_trapezoid(axis, area=area, duration=duration, system=SYSTEM)


class Writer:
    """Whatever the options, the pulses and each line's centre keep their times, so the echoes stay the same."""

    def __init__(self, uses=True, oversampling=1, ramps=False, navigators=False, fat=False, acceleration=1, skipped=0):
        vars(self).update(locals())
        self.sequence = pp.Sequence(SYSTEM)
        self.add = self.sequence.add_block
        ramp, flat = (2e-4, 4e-4) if ramps else (8e-5, 6.4e-4)
        amplitude = MATRIX * STEP / (flat + ramp * ramps)
        self.reads = [
            pp.make_trapezoid("x", amplitude=sign * amplitude, flat_time=flat, rise_time=ramp, system=SYSTEM)
            for sign in (1, -1)
        ]
        self.area = amplitude * (flat + ramp)
        samples, duration, delay = (50, 8e-4, 0) if ramps else (MATRIX, flat, ramp)
        self.adc = pp.make_adc(samples * oversampling, duration=duration, delay=delay, system=SYSTEM)
        self.half_step = amplitude * duration / samples / oversampling / 2

    def pulse(self, degrees, use, position, phase=0.0):
        shape = {"duration": 2e-3, "slice_thickness": THICKNESS, "apodization": 0.5, "return_gz": True}
        stated = {"use": use} if self.uses else {}
        rf, gz, _ = pp.make_sinc_pulse(np.radians(degrees), system=SYSTEM, **shape, **stated)
        rf.freq_offset = gz.amplitude * position
        rf.phase_offset = phase - 2 * np.pi * rf.freq_offset * 1e-3
        self.add(rf, gz)
        return gz.amplitude * (gz.flat_time + gz.rise_time)

    def lines(self, count, blip, acquire=True):
        for line in range(count):
            self.add(self.reads[line % 2], *[self.adc] * acquire)
            self.add(lobe("y", blip * STEP, 2e-4), pp.make_delay(abs(blip) * LINE_TIME - 8e-4))

    def spoil(self, pause):
        self.add(lobe("z", 3100, 2e-3))
        self.add(pp.make_delay(pause))

    def shot(self, position=0.0, acquire=True, pause=1.0):
        if self.fat:
            stated = {"use": "saturation"} if self.uses else {}
            self.add(pp.make_gauss_pulse(1.9, duration=8e-3, bandwidth=420, freq_offset=-420, system=SYSTEM, **stated))
            self.add(lobe("z", 2300, 2e-3))
        for number, (x, y) in enumerate(SHIFTS):
            area = self.pulse(30, "excitation", position)
            self.add(lobe("z", -area / 2))
            if self.navigators and number == 0:
                self.add(lobe("x", -self.area / 2 - self.half_step))
                for line in range(3):
                    self.add(self.reads[line % 2], *[self.adc] * acquire)
                self.add(lobe("x", -self.area / 2 + self.half_step), pp.make_delay(2.6e-3))
            else:
                self.add(pp.make_delay(6e-3))
            self.add(lobe("x", -x * STEP), lobe("y", -y * STEP), *[lobe("z", -area / 2)] * (number < 3))
        self.add(lobe("z", 1000))
        self.pulse(180, "refocusing", position, np.pi / 2)
        self.add(lobe("z", 1000))
        start = lobe("x", -self.area / 2 - self.half_step), lobe("y", (self.skipped - MATRIX // 2) * STEP)
        self.add(*start, pp.make_delay(1e-3 + self.skipped * LINE_TIME))
        self.lines((MATRIX - self.skipped) // self.acceleration, self.acceleration, acquire)
        self.spoil(pause)

    def calibration(self, kind, position=0.0):
        """Twelve central lines: as one train, as two interleaved trains, or with an excitation for each line."""
        starts = {"train": [-6], "segments": [-6, -5], "flash": range(-6, 6)}[kind]
        for first in starts:
            area = self.pulse(10, "excitation", position)
            start = lobe("x", -self.area / 2 - self.half_step), *[lobe("y", first * STEP or 1e-9)]
            self.add(*start, lobe("z", -area / 2))
            self.lines(12 // len(starts), 1 if kind == "flash" else len(starts))
            self.spoil(0.3)
        self.add(pp.make_delay(2.0))


def write_moled(
    path, fov=(WIDTH, WIDTH, THICKNESS), slices=(0,), dummies=0, repetitions=1, calibration=None, minor=5, **options
):
    """Write the sequence, and return the path as text. `slices` are positions in metres, in the order played."""
    writer = Writer(**options)
    for position in slices if calibration else ():
        writer.calibration(calibration, position)
    for repetition in range(dummies + repetitions):
        for position in slices:
            writer.shot(position, acquire=repetition >= dummies, pause=round(2 / len(slices), 3))
    if fov:
        writer.sequence.set_definition("FOV", list(fov))
    with warnings.catch_warnings(action="ignore"):
        writer.sequence.write(str(path))
    if minor == 4:
        path.write_text(as_version_1_4(path.read_text()))
    return str(path)


def as_version_1_4(text):
    """Take out the columns that version 1.5 added."""
    text = text.replace("minor 5", "minor 4")
    for section, columns in (("RF", (0, 1, 2, 3, 4, 6, 9, 10)), ("ADC", (0, 1, 2, 3, 6, 7))):
        table = re.search(rf"\[{section}\]\n(.*?)\n\n", text, re.S)[1]
        text = text.replace(table, "\n".join(" ".join(row.split()[n] for n in columns) for row in table.splitlines()))
    return text


WAYS = {
    "plain": {},
    "version 1.4": {"minor": 4},
    "no uses": {"uses": False},
    "millimetres": {"fov": (220, 220, 4)},
    "oversampling": {"oversampling": 2},
    "ramps": {"ramps": True},
    "navigators": {"navigators": True},
    "fat": {"fat": True, "uses": False},
    "dummies": {"dummies": 1},
    "slices": {"slices": (-0.005, 0.005, 0), "repetitions": 2, "fov": (WIDTH, WIDTH, 0.015)},
    "partial Fourier": {"skipped": 2},
    "calibration train": {"acceleration": 2, "calibration": "train"},
    "calibration segments": {"acceleration": 2, "calibration": "segments"},
    "calibration flash": {"acceleration": 2, "calibration": "flash"},
    "everything": {
        "minor": 4,
        "fov": (220, 220, 10),
        "oversampling": 2,
        "ramps": True,
        "navigators": True,
        "fat": True,
        "dummies": 1,
        "slices": (0.0025, -0.0025),
        "repetitions": 2,
        "acceleration": 2,
        "calibration": "train",
    },
}
