"""The imperfections of a simulated scanner. A range is [low, high]; one number fixes the value."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from tasks.settings import Settings


def _as_range(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value, value
    return [*value, *value] if isinstance(value, list) and len(value) == 1 else value


def _between(low: float, high: float) -> AfterValidator:
    def check(value: tuple[float, float]) -> tuple[float, float]:
        if not low <= value[0] <= value[1] <= high:
            raise ValueError(f"{list(value)} is not a rising range within {low:g} to {high:g}")
        return value

    return AfterValidator(check)


Range = Annotated[tuple[float, float], BeforeValidator(_as_range)]
Share = Annotated[float, Field(ge=0, le=1)]
SHORT_REPETITION_S = (0.5, 2.0)


class Nonidealities(Settings):
    """The ranges from which each simulated scan draws its imperfections."""

    noise: Annotated[Range, _between(0, 0.5)] = (0.001, 0.05)
    """The standard deviation of the noise over M0, in a 12 mm3 voxel sampled for 40 ms. It is drawn log-uniformly."""
    b1: Annotated[Range, _between(0.1, 2)] = (0.7, 1.3)
    """The bounds of the smooth B1 field, which multiplies all flip angles."""
    b0_hz: Annotated[Range, _between(-1000, 1000)] = (-100, 100)
    """The bounds of the off-resonance, which is a smooth field with local blobs."""
    b0_texture_hz: Annotated[Range, _between(0, 50)] = (0, 2)
    """The standard deviation of the fine structure that tissue adds to the off-resonance."""
    pulse_phase_deg: Annotated[Range, _between(-180, 180)] = (-30, 30)
    """The error in each excitation's phase, as an off-centre field of view causes it."""
    shift_error: Annotated[Range, _between(-0.5, 0.5)] = (-0.05, 0.05)
    """The relative error of each echo-shifting gradient, on each axis."""
    echo_offset: Annotated[Range, _between(-16, 16)] = (-3, 3)
    """The offset in k-space that all echoes share, in samples along each axis."""
    velocity_cm_s: Annotated[Range, _between(-100, 100)] = (-10, 10)
    """The speed of a moving head along each in-plane axis."""
    rotation_deg_s: Annotated[Range, _between(-200, 200)] = (-50, 50)
    """The speed at which a turning head rotates in plane."""
    translating_share: Share = 0.3
    """The share of the samples in which the head moves."""
    rotating_share: Share = 0.1
    """The share of the samples in which the head turns."""
    time_bandwidth: Annotated[Range, _between(1.5, 12)] | Literal["ideal"] = (2, 8)
    """The time-bandwidth product of the sinc pulses, which sets the slice profile. 'ideal' gives a box."""
    through_slice_hz: Annotated[Range, _between(-50, 50)] = (-15, 15)
    """The bounds of the change of B0 over one slice thickness."""
    receive_phase_rad: Annotated[Range, _between(0, 20)] = (0, 2)
    """The peak of the smooth receive phase. A constant phase is always drawn."""
    shading: Annotated[Range, _between(0, 2)] = (0, 0.5)
    """The peak of the logarithm of the smooth receive sensitivity."""
    ghost_samples: Annotated[Range, _between(-3, 3)] = (-0.7, 0.7)
    """The shift along readout between odd and even lines, which causes a Nyquist ghost."""
    ghost_share: Share = 0.3
    """The share of the samples with a ghost. Half of those have the ghost of a twofold accelerated scan."""
    fat: Annotated[Range, _between(0, 1)] = (0, 0.15)
    """The share of the scalp's fat signal that is left after fat suppression."""
    fat_hz: float = -440
    """The chemical shift of fat. The default is for 3 T."""
    repetition_s: Annotated[Range, _between(0.05, 1000)] = (2, 10)
    """The time between two shots of one slice."""
    short_repetition_share: Share = 0.15
    """The share of the samples that are repeated after only 0.5 to 2 s instead, which saturates fluid."""
    steep_b0_hz: Annotated[Range, _between(-200, 200)] = (-90, 90)
    """The height of up to four narrow blobs of off-resonance, as metal, bone and air cause them."""
    steep_b0_share: Share = 0.35
    """The share of the samples that have such blobs."""
    scalp: Annotated[Range, _between(0, 2)] = (0, 1.2)
    """The factor on the signal of everything outside the brain."""
    train_offset: Annotated[Range, _between(-16, 16)] = (-2.5, 2.5)
    """The further offset in k-space of each train after the first, in samples along each axis."""
    train_shift_error: Annotated[Range, _between(-4, 4)] = (-0.5, 0.5)
    """The samples by which each echo-shifting gradient seems to differ in a later train, as eddy currents cause it."""
    train_phase_rad: Annotated[Range, _between(0, 20)] = (0, 0.8)
    """The peak of the smooth phase that each later train has of its own, besides a constant one."""
    refocusing: Annotated[Range, _between(0.1, 2)] = (0.7, 1.3)
    """The bounds of a smooth factor on the signal after a refocusing pulse, beyond what B1 and its profile give."""


_ABSENT_IN_FORMAT_1 = {
    "short_repetition_share": 0,
    "steep_b0_share": 0,
    "scalp": 1,
    "train_offset": 0,
    "train_shift_error": 0,
    "train_phase_rad": 0,
    "refocusing": 1,
}


class SampleSettings(Settings):
    """What decides a sample, besides its protocol, its template and its index."""

    lesion_share: Share = 0.5
    """The share of the samples that get lesions."""
    phantom_share: Share = 0.1
    """The share of the samples that show tubes in place of a head."""
    vary_contrast: bool = True
    """Draw a new contrast and texture for each sample. Without it, all keep their templates' anatomy and values."""
    seed: NonNegativeInt = 0
    """Sample i depends on this and on i alone."""
    nonidealities: Nonidealities = Nonidealities.model_construct()


def stored_settings(stored: dict[str, Any]) -> SampleSettings:
    """Return the settings that a set's manifest or a bundle's card records. What they do not name was absent."""
    return SampleSettings.model_validate(
        stored | {"nonidealities": _ABSENT_IN_FORMAT_1 | stored.get("nonidealities", {})}
    )
