"""Which scans of an exam belong together. Nothing is averaged or guessed: what stays ambiguous is listed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from infra.errors import InputError
from tasks.cohort.scans import Exam, Scan
from tasks.cohort.sidecars import MIN_T2W_ECHO_TIME, stated_echo_time

Route = Literal["maps", "pd-t2", "t2w"]
"""What a simulation template is made from: measured maps, a PDw with a T2w, or a T2w alone."""
_TIE_BREAKERS = ("run", "acq", "rec")
_SERIES_INDICES = {"echo", "inv", "flip", "chunk"}
"""A file with one of these entities is one member of a series, from which another file may have been combined."""
_INDICES = {"run", *_SERIES_INDICES}


def _unpadded(key: str, value: str) -> str:
    """BIDS lets an index be padded with zeros, so `run-01` is `run-1`."""
    return value.lstrip("0") or "0" if key in _INDICES else value


def _entities(scan: Scan) -> dict[str, str]:
    return {key: _unpadded(key, value) for key, value in scan.entities.items()}


def _acquisition(scan: Scan) -> str:
    return scan.entities.get("acq", "").lower()


def _magnitudes(exam: Exam, suffix: str) -> list[Scan]:
    return [
        scan
        for scan in exam.usable_scans()
        if scan.suffix == suffix and scan.entities.get("part", "mag") == "mag" and _acquisition(scan) != "moled"
        if not scan.is_raw
    ]


def _is_density_echo(scan: Scan, series: list[Scan]) -> bool:
    """Go by the echo time. If none is stated, the first of several echoes is the proton-density one."""
    with suppress(InputError):  # A broken sidecar fails its own scan, when that is read.
        if seconds := stated_echo_time(scan):
            return seconds < MIN_T2W_ECHO_TIME
    echoes = [
        int(other.entities["echo"])
        for other in series
        if other.entities.get("echo", "").isdecimal() and other.stem(("echo", "part")) == scan.stem(("echo", "part"))
    ]
    return len(set(echoes)) > 1 and _entities(scan).get("echo") == str(min(echoes))


def _t2_weighted(exam: Exam, fast: bool) -> list[Scan]:
    """Leave out the proton-density echoes that converters name T2w too.

    A lone scan is returned without reading its sidecars, so that planning a large cohort stays quick.
    `require_t2_weighting` checks it when it is read.
    """
    scans = [scan for scan in _magnitudes(exam, "T2w") if (_acquisition(scan) == "fast") == fast]
    return scans if len(scans) < 2 else [scan for scan in scans if not _is_density_echo(scan, scans)] or scans


def anatomy(exam: Exam, suffix: str) -> list[Scan]:
    """Return the exam's magnitude images with this suffix that are neither MOLED nor under-sampled."""
    return _t2_weighted(exam, fast=False) if suffix == "T2w" else _magnitudes(exam, suffix)


def fast_scans(exam: Exam) -> list[Scan]:
    """Return the exam's under-sampled T2w magnitude images."""
    return _t2_weighted(exam, fast=True)


def raw_scans(exam: Exam, fast: bool) -> list[Scan]:
    """Return the exam's under-sampled or fully sampled T2w scans that are raw k-space."""
    raw = [scan for scan in exam.usable_scans() if scan.is_raw and scan.suffix == "T2w"]
    return [scan for scan in raw if _acquisition(scan) != "moled" and (_acquisition(scan) == "fast") == fast]


def _listed(scans: Sequence[Scan]) -> str:
    return ", ".join(scan.short_name for scan in scans)


def _narrowed(scans: list[Scan], test: Callable[[dict[str, str]], bool]) -> list[Scan]:
    """Keep the scans whose entities pass a test, or all of them if none does."""
    return [scan for scan in scans if test(_entities(scan))] or scans


def _with_entity(scans: list[Scan], key: str, value: str | None) -> list[Scan]:
    return _narrowed(scans, lambda entities: entities.get(key) == value)


def preferred(scans: list[Scan], prefer: Sequence[str]) -> list[Scan]:
    """Keep the scans that have each preferred entity, such as `acq-mprage`, wherever some have it."""
    for key, _, value in (entity.partition("-") for entity in prefer):
        scans = _with_entity(scans, key, _unpadded(key, value))
    return scans


def partner(scan: Scan, candidates: list[Scan], prefer: Sequence[str] = ()) -> Scan | None:
    """Choose the candidate that goes with `scan`, or return None if there is no candidate.

    These narrow the choice in turn: the user's preference, no contrast agent, a combined image before its echoes,
    the same run, acq and rec as `scan`, and the name to which all the others only add entities.
    """
    left = _with_entity(preferred(candidates, prefer), "ce", None)
    left = _narrowed(left, _SERIES_INDICES.isdisjoint)
    for key in _TIE_BREAKERS:
        left = _with_entity(left, key, _entities(scan).get(key))
    names = [_entities(each).items() for each in left]
    left = _narrowed(left, lambda entities: all(entities.items() <= name for name in names))
    if len(left) > 1:
        own = set(left[0].stem(without=()).split("_")) - set(left[1].stem(without=()).split("_"))
        advice = f"choose with --prefer, as in `--prefer {min(own)}`, or with a manifest" if own else "keep one"
        raise InputError(
            f"several {left[0].suffix} files could go with {scan.short_name}: {_listed(candidates)}; {advice}"
        )
    return left[0] if left else None


def by_stem(scans: list[Scan]) -> dict[str, list[Scan]]:
    """Group the files that are parts of one scan, under the stem of the first."""
    groups = defaultdict(list)
    for scan in scans:
        groups[frozenset(item for item in _entities(scan).items() if item[0] not in ("part", "desc"))].append(scan)
    return {files[0].stem(): files for files in groups.values()}


def only(scans: list[Scan]) -> Scan:
    """Return the one file of a scan, and refuse several."""
    if len(scans) > 1:
        raise InputError(f"several files stand for one scan: {_listed(scans)}; keep one")
    return scans[0]


@dataclass(frozen=True)
class Pair:
    """A full or fast T2w, with the T1w and the user's own brain mask that go with it."""

    t2: Scan
    t1: Scan | None
    mask: Scan | None

    @property
    def scans(self) -> list[Scan]:
        return [scan for scan in (self.t1, self.t2, self.mask) if scan]

    @property
    def is_fast(self) -> bool:
        return _acquisition(self.t2) == "fast"


def pair(exam: Exam, t2: Scan, prefer: Sequence[str] = (), allow_missing_t1: bool = False) -> Pair:
    """Find the T1w and the brain mask that go with one of the exam's T2w scans."""
    t1 = partner(t2, anatomy(exam, "T1w"), prefer)
    if t1 is None and not allow_missing_t1:
        raise exam.missing(f"no T1w to go with {t2.public_name}")
    masks = [scan for scan in exam.usable_scans() if scan.suffix == "mask" and _is_brain(scan)]
    return Pair(t2, t1, partner(t2, masks, prefer))


def _is_brain(mask: Scan) -> bool:
    named = mask.entities.get("desc", mask.entities.get("label", "")).lower() == "brain"
    return named and mask.entities.get("space", "orig") in ("orig", "T1w", "T2w")


class TemplateScans(NamedTuple):
    """The scans that one simulation template is made from."""

    route: Route
    scans: tuple[Scan | None, ...]
    """Maps come as (T2, density, T2*), and two echoes as (PDw, T2w) or as one 4D file."""


def template_scans(exam: Exam) -> TemplateScans:
    """Choose the most quantitative source of a simulation template that an exam has.

    Any of several runs is as good a template as the next, so the first is taken.
    """
    if maps := anatomy(exam, "T2map"):
        densities = anatomy(exam, "M0map") or anatomy(exam, "PDmap") or anatomy(exam, "PDw")
        t2star = partner(maps[0], anatomy(exam, "T2starmap"))
        return TemplateScans("maps", (maps[0], partner(maps[0], densities), t2star))
    if dual := anatomy(exam, "PDT2"):
        return TemplateScans("pd-t2", tuple(dual[:2] if "echo" in dual[0].entities else dual[:1]))
    if not (t2w := anatomy(exam, "T2w")):
        raise exam.missing("no T2w, PDT2 or T2map to make a template from")
    own_echoes = [
        scan
        for scan in _magnitudes(exam, "T2w")
        if scan not in t2w and scan.stem(("echo", "part")) == t2w[0].stem(("echo", "part"))
    ]
    density = own_echoes[0] if own_echoes else partner(t2w[0], anatomy(exam, "PDw"))
    return TemplateScans("pd-t2", (density, t2w[0])) if density else TemplateScans("t2w", (t2w[0],))


def moled_scans(exam: Exam) -> list[Scan]:
    """Return all the files of the exam's MOLED scans."""
    return [s for s in exam.usable_scans() if _acquisition(s) == "moled" and s.suffix in ("T2w", "T2starw")]


def moled_parts(scans: list[Scan]) -> dict[str, Scan]:
    """Return one MOLED scan's files by `part`: mag and phase, real and imag, or a complex file under ''."""
    names = {scan.entities.get("part", "") for scan in scans}
    for form in (("mag", "phase"), ("real", "imag"), ("",)):
        if names.issuperset(form):
            return {name: only([s for s in scans if s.entities.get("part", "") == name]) for name in form}
    raise InputError(f"{scans[0].public_name}: MOLED needs complex data, as mag with phase or real with imag")
