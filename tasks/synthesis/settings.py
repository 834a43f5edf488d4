"""The imperfections of a simulated scanner. A range is [low, high]; one number fixes the value."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tasks.settings import Settings


def _pair(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value, value
    return [*value, *value] if isinstance(value, list) and len(value) == 1 else value


def _between(low: float, high: float) -> AfterValidator:
    def check(value: tuple[float, float]) -> tuple[float, float]:
        if not low <= value[0] <= value[1] <= high:
            raise ValueError(f"{list(value)} is not a rising range within {low:g} to {high:g}")
        return value

    return AfterValidator(check)


Range = Annotated[tuple[float, float], BeforeValidator(_pair)]
Share = Annotated[float, Field(ge=0, le=1)]


class Nonidealities(Settings):
    noise: Annotated[Range, _between(0, 0.5)] = (0.001, 0.05)
    """Standard deviation of the real and of the imaginary noise, over the image's peak. Drawn log-uniformly."""
    b1: Annotated[Range, _between(0.1, 2)] = (0.7, 1.3)
    """Bounds of the smooth factor on all flip angles."""
    b0_hz: Annotated[Range, _between(-1000, 1000)] = (-100, 100)
    """Bounds of the off-resonance: smooth, plus local blobs."""
    b0_texture_hz: Annotated[Range, _between(0, 50)] = (0, 2)
    """Standard deviation of the fine structure that tissue adds to it."""
    pulse_phase_deg: Annotated[Range, _between(-180, 180)] = (-30, 30)
    """Error of each excitation's phase, such as an off-centre field of view leaves."""
    shift_error: Annotated[Range, _between(-0.5, 0.5)] = (-0.05, 0.05)
    """Relative error of each shift gradient, on each axis."""
    echo_offset: Annotated[Range, _between(-16, 16)] = (-3, 3)
    """Offset common to all echoes, in samples, on each axis."""
    velocity_cm_s: Annotated[Range, _between(-100, 100)] = (-10, 10)
    """In-plane speed along each axis."""
    rotation_deg_s: Annotated[Range, _between(-200, 200)] = (-50, 50)
    """In-plane rotation."""
    translating_share: Share = 0.3
    """Share of the samples that translate."""
    rotating_share: Share = 0.1
    """Share of the samples that rotate."""
    time_bandwidth: Annotated[Range, _between(1.5, 12)] | Literal["ideal"] = (2, 8)
    """Of the sinc pulses, which sets the slice profile."""
    through_slice_hz: Annotated[Range, _between(-50, 50)] = (-15, 15)
    """Bounds of the change of B0 over one slice thickness."""
    receive_phase_rad: Annotated[Range, _between(0, 20)] = (0, 2)
    """Peak of the smooth receive phase. A constant phase is always drawn."""
    shading: Annotated[Range, _between(0, 2)] = (0, 0.5)
    """Peak of the logarithm of the smooth receive sensitivity."""
    ghost_samples: Annotated[Range, _between(-3, 3)] = (-0.7, 0.7)
    """Readout shift between odd and even lines."""
    ghost_share: Share = 0.3
    """Share of the samples with a ghost; in half of them it is that of twofold acceleration."""
    fat: Annotated[Range, _between(0, 1)] = (0, 0.15)
    """Share of the scalp fat's signal that its suppression leaves."""
    fat_hz: float = -440
    """Chemical shift of fat; the default is for 3 T."""
    repetition_s: Annotated[Range, _between(0.05, 1000)] = (2, 10)
    """Time between shots of one slice."""
