"""A recognised DICOM series as the scans of a cohort."""

import re
from collections.abc import Mapping
from typing import Any

import nibabel as nib
import numpy as np

from infra.dicom.converter import Converted, convert, polar_parts, stacked
from infra.errors import InputError
from infra.nifti import image_bytes, make_image
from infra.storage import json_bytes
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.cohort.sidecars import MIN_T2W_ECHO_TIME
from tasks.importing.dicom_roles import Timings, Verdict, has_contrast_agent
from tasks.importing.filing import NewScan
from tasks.importing.moled import protocol_keys
from tasks.protocols.comparison import suffix_of
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS

Files = dict[tuple[str, str], bytes]


class NotMoledError(InputError):
    """The k-space of a series does not show the echoes of a MOLED protocol."""


def _files(entities: str, image: nib.Nifti1Image, sidecar: Mapping[str, Any]) -> Files:
    return {(entities, ".json"): json_bytes(sidecar), (entities, ".nii.gz"): image_bytes(image)}


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _volume(entities: str, suffix: str, converted: Converted) -> NewScan:
    if converted.stored.ndim > 3:
        raise InputError(f"it holds {converted.stored.shape[3]} repetitions, where one volume is needed")
    return NewScan(entities, suffix, _files("", converted.image(), converted.metadata), _size(converted.stored.shape))


def _phases(verdict: Verdict, magnitudes: list[Converted]) -> list[np.ndarray]:
    """Return the phase of each echo in radians, or nothing if the study has none."""
    series = verdict.phase or verdict.series
    try:
        phases = convert(series, series.echoes("phase"))
    except InputError as error:
        raise InputError(f"its phase, {series.name}: {error}") from None
    if phases and not (
        [each.stored.shape for each in phases] == [each.stored.shape for each in magnitudes]
        and np.allclose(phases[0].geometry.affine, magnitudes[0].geometry.affine, atol=0.01)
    ):
        raise InputError(f"its phase, {series.name}, has other slices or echoes than its magnitude; one may be missing")
    return [each.radians() for each in phases]


def _multi_echo(verdict: Verdict) -> NewScan:
    magnitudes = convert(verdict.series, verdict.series.echoes())
    files: Files = {}
    phases = _phases(verdict, magnitudes)
    for index, echo in enumerate(magnitudes):
        files |= _files(f"echo-{index + 1}" + "_part-mag" * bool(phases), echo.image(), echo.metadata)
        if phases:
            phase = make_image(phases[index], echo.geometry)
            files |= _files(f"echo-{index + 1}_part-phase", phase, echo.metadata | {"Units": "rad"})
    return NewScan("", str(verdict.role), files, f"{len(magnitudes)} echoes of {_size(magnitudes[0].stored.shape)}")


def _magnitude_and_phase(verdict: Verdict) -> tuple[Converted, np.ndarray, np.ndarray]:
    """Return a complex series' first image, and its magnitude and phase as (i, j, slices, echoes, repetitions)."""
    series = verdict.series
    if series.echoes("imag") and series.echoes("real") and not series.echoes("phase"):
        echoes, phases = polar_parts(series)
    else:
        echoes = convert(series, series.echoes())
        phases = _phases(verdict, echoes)
    if not phases:
        raise InputError("a MOLED scan needs its phase, and the study holds none; export the phase images too")
    shape = *echoes[0].stored.shape[:3], len(echoes), -1
    return echoes[0], stacked([each.values for each in echoes]).reshape(shape), stacked(phases).reshape(shape)


def _shows_echoes(images: np.ndarray, protocol: Protocol) -> bool:
    try:
        return images.shape[3] == len(protocol.trains) and bool(check_echoes(images.transpose(2, 3, 0, 1), protocol))
    except EchoCheckError:
        return False


def _moled_suffix(verdict: Verdict, trains: int) -> str:
    """Guess what a scan of an unnamed protocol is weighted by. `infer` takes the protocol from the user."""
    words = set(re.findall("[a-z]+", verdict.series.description.lower()))
    timings = Timings.of(verdict.series)
    is_refocused = "se" in words or ("gre" not in words and (timings.is_spin_echo or not timings.is_gradient_echo))
    return "T2w" if trains > 1 or is_refocused else "T2starw"


def _moled(verdict: Verdict, protocol: Protocol | None) -> list[NewScan]:
    """Echoes are echo trains, and repetitions are runs, unless the protocol has just as many trains as repetitions."""
    first, magnitude, phase = _magnitude_and_phase(verdict)
    if protocol and magnitude.shape[3:] == (1, len(protocol.trains)):
        magnitude, phase = magnitude.swapaxes(3, 4), phase.swapaxes(3, 4)
    images = magnitude[..., 0] * np.exp(1j * phase[..., 0])
    if not any(
        _shows_echoes(images, each) for each in ([protocol] if protocol else map(load_protocol, BUILT_IN_PROTOCOLS))
    ):
        expected = protocol.name if protocol else "a built-in protocol; --protocol names another"
        raise NotMoledError(f"its {images.shape[3]} echo train(s) do not show the echoes of {expected}")
    sidecar = first.metadata | (protocol_keys(protocol) if protocol else {})
    suffix = suffix_of(protocol) if protocol else _moled_suffix(verdict, images.shape[3])
    notes = [] if protocol else ["Protocols look alike in k-space, so give --protocol, either here or to infer."]
    scans = []
    for shot in range(magnitude.shape[4]):
        files: Files = {}
        for part, values, units in (("phase", phase, "rad"), ("mag", magnitude, "arbitrary")):
            voxels = stacked(list(np.moveaxis(values[..., shot], 3, 0)))
            files |= _files(f"part-{part}", make_image(voxels, first.geometry), sidecar | {"Units": units})
        scans.append(NewScan("acq-moled", suffix, files, _size(voxels.shape), notes))
    return scans


def scans_of(verdict: Verdict, protocol: Protocol | None) -> list[NewScan]:
    """Convert a series that has a role. A dual-echo T2w gives a PDw too, and a repeated MOLED shot several runs."""
    series, echoes = verdict.series, verdict.series.echoes()
    if verdict.role == "MOLED":
        return _moled(verdict, protocol)
    if verdict.role in ("MEGRE", "MESE"):
        return [_multi_echo(verdict)]
    if verdict.role == "T1w":
        return [_volume("ce-enhanced" * has_contrast_agent(series), "T1w", convert(series, echoes[:1])[0])]
    if verdict.role == "fast":
        return [_volume("acq-fast", "T2w", convert(series, echoes[-1:])[0])]
    scans = [_volume("", "T2w", convert(series, echoes[-1:])[0])]
    if len(echoes) == 2 and echoes[0].echo_ms < 1000 * MIN_T2W_ECHO_TIME:
        scans.append(_volume("", "PDw", convert(series, echoes[:1])[0]))
    return scans
