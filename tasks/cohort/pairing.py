"""Which scans of an exam belong together. Nothing is averaged or guessed: what stays ambiguous is listed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from infra.errors import InputError
from infra.records import digest
from infra.storage import size_of
from tasks.cohort.scans import Exam, Scan

Route = Literal["maps", "pd-t2", "t2w"]
_TIE_BREAKERS = ("run", "acq", "rec")


def _acquisition(scan: Scan) -> str:
    return scan.entities.get("acq", "").lower()


def anatomy(exam: Exam, suffix: str) -> list[Scan]:
    """Magnitude images that are neither MOLED nor under-sampled."""
    return [scan for scan in _magnitudes(exam, suffix) if suffix != "T2w" or _acquisition(scan) != "fast"]


def fast_scans(exam: Exam) -> list[Scan]:
    return [scan for scan in _magnitudes(exam, "T2w") if _acquisition(scan) == "fast"]


def _magnitudes(exam: Exam, suffix: str) -> list[Scan]:
    return [
        scan
        for scan in exam.usable_scans()
        if scan.suffix == suffix and scan.entities.get("part", "mag") == "mag" and _acquisition(scan) != "moled"
    ]


def _listed(scans: Sequence[Scan]) -> str:
    return ", ".join(scan.location.name for scan in scans)


def preferred(scans: list[Scan], prefer: Sequence[str]) -> list[Scan]:
    """Narrow to those with each preferred entity, such as `acq-mprage`, wherever some have it."""
    for entity in prefer:
        scans = [scan for scan in scans if entity in scan.stem(without=()).split("_")] or scans
    return scans


def partner(scan: Scan, candidates: list[Scan], prefer: Sequence[str] = ()) -> Scan | None:
    """The user's preference, then no contrast agent, then the same run, acq and rec as `scan`."""
    candidates = preferred(candidates, prefer)
    candidates = [each for each in candidates if "ce" not in each.entities] or candidates
    for key in _TIE_BREAKERS:
        candidates = [each for each in candidates if each.entities.get(key) == scan.entities.get(key)] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"several {candidates[0].suffix} files could go with {scan.location.name}: {_listed(candidates)}; "
            "choose with --prefer or a manifest"
        )
    return candidates[0] if candidates else None


def by_stem(scans: list[Scan]) -> dict[str, list[Scan]]:
    groups = defaultdict(list)
    for scan in scans:
        groups[scan.stem()].append(scan)
    return groups


def only(scans: list[Scan]) -> Scan:
    if len(scans) > 1:
        raise InputError(f"several files stand for one scan: {_listed(scans)}; keep one")
    return scans[0]


@dataclass(frozen=True)
class Pair:
    t2: Scan
    t1: Scan | None
    mask: Scan | None

    @property
    def scans(self) -> list[Scan]:
        return [scan for scan in (self.t1, self.t2, self.mask) if scan]

    @property
    def fingerprint(self) -> str:
        """Recognises the T2w scan again, wherever it is copied to, without naming it."""
        return digest(self.t2.stem(), str(size_of(self.t2.identity)))

    @property
    def is_fast(self) -> bool:
        return _acquisition(self.t2) == "fast"


def pair(exam: Exam, t2: Scan, prefer: Sequence[str] = (), allow_missing_t1: bool = False) -> Pair:
    t1 = partner(t2, anatomy(exam, "T1w"), prefer)
    if t1 is None and not allow_missing_t1:
        raise InputError(f"no T1w to go with {t2.location}")
    masks = [scan for scan in exam.usable_scans() if scan.suffix == "mask" and _is_brain(scan)]
    return Pair(t2, t1, partner(t2, masks, prefer))


def _is_brain(mask: Scan) -> bool:
    named = mask.entities.get("desc", mask.entities.get("label", "")).lower() == "brain"
    return named and mask.entities.get("space", "orig") in ("orig", "T1w", "T2w")


def template_scans(exam: Exam) -> tuple[Route, tuple[Scan | None, ...]]:
    """The most quantitative source that an exam has. Any of several runs is as good a template as the next."""
    if maps := anatomy(exam, "T2map"):
        densities = anatomy(exam, "M0map") or anatomy(exam, "PDmap") or anatomy(exam, "PDw")
        return "maps", (maps[0], partner(maps[0], densities), partner(maps[0], anatomy(exam, "T2starmap")))
    if dual := anatomy(exam, "PDT2"):
        return "pd-t2", tuple(dual[:2] if "echo" in dual[0].entities else dual[:1])
    if not (t2w := anatomy(exam, "T2w")):
        raise InputError("no T2w, PDT2 or T2map to make a template from")
    density = partner(t2w[0], anatomy(exam, "PDw"))
    return ("pd-t2", (density, t2w[0])) if density else ("t2w", (t2w[0],))


def moled_scans(exam: Exam) -> list[Scan]:
    return [s for s in exam.usable_scans() if _acquisition(s) == "moled" and s.suffix in ("T2w", "T2starw")]


def moled_parts(scans: list[Scan]) -> dict[str, Scan]:
    """One scan's files by `part`: mag and phase, real and imag, or a complex file under ''."""
    names = {scan.entities.get("part", "") for scan in scans}
    for form in (("mag", "phase"), ("real", "imag"), ("",)):
        if names.issuperset(form):
            return {name: only([s for s in scans if s.entities.get("part", "") == name]) for name in form}
    raise InputError(f"{scans[0].location}: MOLED needs complex data, as mag with phase or real with imag")
