"""What each series of a study is. Its timings decide, and its description only where timings cannot."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from infra.dicom.headers import Frame
from infra.dicom.series import Series
from tasks.cohort.sidecars import MIN_T2W_ECHO_TIME

Role = Literal["T1w", "T2w", "fast", "MOLED", "MEGRE", "MESE"]
SINGLE_ROLES: tuple[Role, ...] = ("T1w", "T2w")
"""An exam gets one scan of each of these. Several of any other kind become runs."""
MIN_SLICES = 4
MAX_SHOTS = 16
"""An echo-planar series with more repetitions is a time series, unless it is called MOLED."""
FAST_RATIO, FAST_MM = 1.9, 1.5
"""A fast scan's acquired pixels are this many times longer along phase encoding, and at least this long. A routine
scan of 512 by 256 meets only the first condition."""
_T2W_ECHO_MS = 1000 * MIN_T2W_ECHO_TIME
_COMPUTED = {"MPR", "MIP", "PROJECTION IMAGE", "REFORMATTED", "ADC", "TRACEW", "FA", "SUB", "SCREEN SAVE", "T2 MAP"}
_T1W_LOOK_ALIKES = r"locali[sz]er|scout|survey|calib|field.?map|(?<![a-z])(b[01]|tof|mra|mrv)(?![a-z])|angio"
_FLAIR = r"flair|dark.?fluid|da-fl|tirm|stir"


@dataclass(frozen=True)
class Timings:
    """Times are in milliseconds, and zero where the header does not give them."""

    repetition: float
    echoes: list[float]
    inversion: float
    flip_deg: float
    is_inverted: bool
    is_spin_echo: bool
    is_gradient_echo: bool
    is_echo_planar: bool
    is_3d: bool

    @classmethod
    def of(cls, series: Series) -> Self:
        frame = series.first
        kinds = {*frame.values("ScanningSequence"), frame.text("EchoPulseSequence")}
        inversion = frame.number("InversionTime", "InversionTimes")
        return cls(
            frame.number("RepetitionTime"),
            [contrast.echo_ms for contrast in series.echoes()],
            inversion,
            frame.number("FlipAngle"),
            is_inverted=inversion > 0 or "IR" in kinds or frame.text("InversionRecovery") == "YES",
            is_spin_echo=bool(kinds & {"SE", "SPIN", "BOTH"}),
            is_gradient_echo=bool(kinds & {"GR", "GRADIENT"}),
            is_echo_planar="EP" in kinds or frame.text("EchoPlanarPulseSequence") == "YES",
            is_3d=frame.text("MRAcquisitionType") == "3D",
        )

    def __str__(self) -> str:
        echoes = "/".join(f"{time:.3g}" for time in self.echoes[:3]) + "/..." * (len(self.echoes) > 3)
        inversion = f", TI {self.inversion:.4g}" * bool(self.inversion)
        return f"{'3D' if self.is_3d else '2D'}, TR {self.repetition:.5g}, TE {echoes}{inversion} ms"

    @property
    def is_t1_weighted(self) -> bool:
        if self.echoes[0] > 30 or not self.repetition:
            return False
        if self.is_inverted:  # A shorter inversion time suppresses fat, and a longer one fluid or tissue.
            return 300 <= self.inversion <= 1300 or (not self.inversion and self.echoes[0] <= 12)
        if self.is_spin_echo:
            return self.repetition <= 1000
        if self.is_3d and self.repetition >= 1500:  # Only a prepared gradient echo waits this long.
            return self.echoes[0] <= 6 and 0 < self.flip_deg <= 20
        if self.repetition <= 50:  # A short repetition with a large flip angle is a balanced sequence.
            return self.is_3d and self.echoes[0] <= 10 and self.flip_deg <= (30 if self.repetition < 15 else 60)
        return self.repetition <= 800 and self.echoes[0] <= 15 and (self.flip_deg >= 40 or not self.flip_deg)

    @property
    def is_t2_weighted(self) -> bool:
        refocused = self.is_spin_echo or not self.is_gradient_echo
        return refocused and not self.is_inverted and self.echoes[-1] >= _T2W_ECHO_MS and self.repetition >= 1000


@dataclass(frozen=True)
class Verdict:
    series: Series
    role: Role | None
    why: str
    """The timings of a series that has a role, and otherwise the reason for passing it over."""
    phase: Series | None = None
    """The series that holds its phase, if that is another one."""
    is_certain: bool = True
    """An echo-planar series with a phase is a MOLED scan only if its k-space turns out to show the echoes."""


def _acquired_pixel_mm(frame: Frame) -> tuple[float, float]:
    """Return the size of an acquired pixel along the readout and along phase encoding."""
    stored = np.array(frame.shape)
    matrix = frame.values("AcquisitionMatrix")
    if len(matrix) == 4 and any(matrix[:2]) and any(matrix[2:]):
        samples, lines, phase_axis = max(matrix[:2]), max(matrix[2:]), int(bool(matrix[0]))
    else:
        samples = frame.number("MRAcquisitionFrequencyEncodingSteps") or np.inf
        lines, phase_axis = (
            frame.number("MRAcquisitionPhaseEncodingStepsInPlane") or np.inf,
            int(frame.pixel_mm.argmax()),
        )
    if direction := frame.text("InPlanePhaseEncodingDirection"):
        phase_axis = int(direction != "ROW")
    extent = stored * frame.pixel_mm
    return extent[1 - phase_axis] / min(samples, stored[1 - phase_axis]), extent[phase_axis] / min(
        lines, stored[phase_axis]
    )


def _is_fast(series: Series) -> bool:
    readout, phase = _acquired_pixel_mm(series.first)
    return phase >= max(FAST_RATIO * readout, FAST_MM)


def _is_called(series: Series, pattern: str) -> bool:
    return bool(re.search(pattern, f"{series.description} {series.first.text('ProtocolName')}", re.I))


def _phase_of(series: Series, study: Sequence[Series]) -> Series | None:
    """Return the series of phase images that a scanner stored next to this one."""
    partners = [
        other
        for other in study
        if other.is_one_stack
        and set(other.volumes) == set(other.echoes("phase"))
        and other.first.shape == series.first.shape
        and np.allclose(other.first.directions, series.first.directions, atol=2e-3)
        and other.first.number("RepetitionTime") == series.first.number("RepetitionTime")
        and (
            0 <= other.number - series.number <= 1
            or (other.number > series.number and other.description == series.description)
        )
    ]
    return None if series.echoes("phase") else min(partners, key=lambda other: other.number, default=None)


def _unusable(series: Series) -> str:
    """Return why a series cannot be a scan of any use, whatever its timings."""
    if series.first.text("Manufacturer") == "quickmri":
        return "a result of quickmri"
    if not series.is_one_stack or "LOCALIZER" in series.first.kinds:
        return "a localiser, or no stack of parallel slices"
    if not (series.echoes() or series.echoes("real")):
        return "a phase image"
    return ""


def _anatomical_role(series: Series, timings: Timings) -> Role | str:
    """Return the role of a series that is not echo-planar, or why it has none."""
    if len(timings.echoes) > 2 and not timings.is_inverted:
        return "MESE" if timings.is_spin_echo else "MEGRE"
    if len(timings.echoes) == 2 and timings.is_gradient_echo and not timings.is_inverted:
        return "a field map, or another gradient echo with two echoes"
    if len(series.slices) < MIN_SLICES:
        return f"only {len(series.slices)} slice(s)"
    if timings.is_t1_weighted:
        return "described as a scout, a map or an angiogram" if _is_called(series, _T1W_LOOK_ALIKES) else "T1w"
    if timings.is_inverted:
        return "a FLAIR, or another inversion recovery"
    if not timings.is_t2_weighted:
        return "neither T1- nor T2-weighted"
    # Some headers omit the inversion, so a repetition time that fits a FLAIR leaves the word to the description.
    if _is_called(series, _FLAIR) and timings.repetition >= (4500 if timings.is_3d else 6000):
        return "described as a FLAIR"
    return "fast" if _is_fast(series) else "T2w"


def recognise(series: Series, study: Sequence[Series]) -> Verdict:
    if why := _unusable(series):
        return Verdict(series, None, why)
    timings, phase = Timings.of(series), _phase_of(series, study)
    if series.first.kinds & _COMPUTED and "ORIGINAL" not in series.first.kinds:
        return Verdict(series, None, "computed from another series")
    if _is_called(series, "moled"):
        return Verdict(series, "MOLED", "by its description", phase)
    if "DIFFUSION" in series.first.kinds or any(frame.number("DiffusionBValue") for frame in series.frames):
        return Verdict(series, None, "diffusion-weighted")
    if timings.is_echo_planar or not timings.echoes:
        is_complex = phase or series.echoes("phase") or series.echoes("imag")
        if is_complex and len(series.volumes[series.first.contrast]) <= MAX_SHOTS * len(series.slices):
            return Verdict(series, "MOLED", "by the echoes in its k-space", phase, is_certain=False)
        return Verdict(series, None, "echo-planar, and no MOLED scan" if timings.echoes else "no magnitude image")
    match role := _anatomical_role(series, timings):
        case "MEGRE" | "MESE":
            return Verdict(series, role, str(timings), phase)
        case "T1w" | "T2w" | "fast":
            return Verdict(series, role, str(timings))
    return Verdict(series, None, f"{role} ({timings})")


def is_named(series: Series, name: str) -> bool:
    """Say whether the user means this series, by its number or by its whole description."""
    return name.lower() in (str(series.number), series.description.lower())


def _as_named(verdict: Verdict, role: Role, study: Sequence[Series]) -> Verdict:
    """The user's word settles what is unclear. It cannot make a series what its timings rule out."""
    if _unusable(series := verdict.series):
        return verdict
    if role == "MOLED":
        return Verdict(series, role, "as named", _phase_of(series, study))
    timings = Timings.of(series)
    if not timings.echoes or (
        timings.echoes[0] >= _T2W_ECHO_MS
        if role == "T1w"
        else timings.is_inverted or 0 < timings.echoes[-1] < _T2W_ECHO_MS
    ):
        return Verdict(series, None, f"its timings ({timings}) rule out that it is the {role} scan")
    return Verdict(series, role, f"as named; {timings}")


def _merit(verdict: Verdict) -> tuple[bool, ...]:
    """Prefer an acquired image, then no contrast agent, a 3D T1w, one echo, and the scanner's corrections."""
    frame, is_t1w = verdict.series.first, verdict.role == "T1w"
    return (
        "ORIGINAL" in frame.kinds,
        not (is_t1w and has_contrast_agent(verdict.series)),
        is_t1w and frame.text("MRAcquisitionType") == "3D",
        len(verdict.series.echoes()) == 1,
        "ND" not in frame.kinds,
        "NORM" in frame.kinds,
    )


def has_contrast_agent(series: Series) -> bool:
    return series.first.text("ContrastBolusAgent").upper() not in ("", "NO", "NONE")


def judge_study(study: Sequence[Series], names: Mapping[Role, Sequence[str]]) -> tuple[list[Verdict], list[str]]:
    """Return a verdict on each series of a study, and the choices that are left for the user to make."""
    verdicts, open_choices = [recognise(series, study) for series in study], []
    for role, given in names.items():
        named = [any(is_named(series, name) for name in given) for series in study]
        for index, verdict in enumerate(verdicts if any(named) else ()):
            if named[index]:
                verdicts[index] = _as_named(verdict, role, study)
                if verdicts[index].role != role:
                    open_choices.append(f"{verdict.series.name} was named, but is passed over: {verdicts[index].why}")
            elif verdict.role == role:
                verdicts[index] = Verdict(verdict.series, None, f"another series was named as the {role} scan")
    for role in SINGLE_ROLES:
        candidates = [verdict for verdict in verdicts if verdict.role == role]
        best = [verdict for verdict in candidates if _merit(verdict) == max(map(_merit, candidates))]
        flag = f"--{role.lower()}"
        if len(best) > 1:
            listed = "; ".join(f"{verdict.series.name} ({verdict.why})" for verdict in best)
            open_choices.append(
                f"several series could be the {role}: {listed}. Name one, as in {flag} {best[0].series.number}"
            )
        for index, verdict in enumerate(verdicts):
            if verdict.role == role and (len(best) > 1 or verdict is not best[0]):
                why = f"a candidate for the {role} ({verdict.why}); {flag} {verdict.series.number} takes it"
                verdicts[index] = replace(verdict, role=None, why=why)
    return verdicts, open_choices
