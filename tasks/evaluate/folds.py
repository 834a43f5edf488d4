"""Cross-validation by subject. Each fold is one item: a Ray actor trains it, or resumes it, and then scores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from tasks.anatomy.settings import PreprocessSettings
from tasks.bundle import WEIGHTS, open_bundle
from tasks.cohort.scans import Cohort
from tasks.evaluate.settings import EvaluateSettings
from tasks.evaluate.stage import MAX_SAMPLES, ScoreSamples, cases, variant_of
from tasks.evaluate.tables import write_map_table, write_recon_tables
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.recon.scoring import ScoreExam
from tasks.methods.recon.settings import ReconSettings
from tasks.report import methods
from tasks.runner import Item, Produced, Run, Stage
from tasks.simulated_set import Dataset
from tasks.train.stage import Plan, mapping_plan, recon_plan


@dataclass(frozen=True)
class _Fold:
    plan: Plan
    tests: list[Item[Any]]
    labels: dict[str, Any]
    """What its rows of scores begin with."""


@dataclass(frozen=True)
class _RunFold:
    out: Location
    work: Location

    def __call__(self, item: Item[_Fold]) -> Produced:
        import torch

        from models.engine import best_device
        from tasks.trainer.loop import train

        fold, folder = item.job, f"folds/{item.name}"
        if not (fold.plan.is_in(self.out / folder) and (self.out / folder / "model" / WEIGHTS).identity()):
            job = fold.plan.job(self.out / folder, self.work)
            train(job, best_device(), torch.get_num_threads())
            job.scratch.delete()
        bundle = open_bundle((self.out / folder).url)
        score = (ScoreExam if bundle.task == "recon" else ScoreSamples)(bundle, self.out, folder)
        scored = {test.name: score(test).figures for test in fold.tests}
        rows = [fold.labels | row for figures in scored.values() for row in figures.pop("rows")]
        return Produced([folder], {"rows": rows, "tests": scored})


def _groups(subjects: set[str], count: int | None) -> dict[str, list[str]]:
    if len(subjects) < max(2, count or 0):
        raise InputError(
            f"cross-validation needs at least {max(2, count or 0)} subjects, and {len(subjects)} are usable"
        )
    if count is None:
        return {subject: [subject] for subject in sorted(subjects)}
    return {f"{number + 1}of{count}": sorted(subjects, key=digest)[number::count] for number in range(count)}


def _run(run: Run, out: Location, folds: dict[str, _Fold], shown: Sequence[str]) -> list[dict[str, Any]]:
    items = [Item(name, fold, digest(fold.plan.key, [test.key for test in fold.tests])) for name, fold in folds.items()]
    stage = Stage("cross-validate", _RunFold(out, run.work), "ray-train", out, run.records_for("folds", out))
    run.describe(methods.model(items[0].job.plan.card) + " Scores are cross-validated by subject.")
    records = run.execute(stage, items)
    if run.options.dry_run:
        return []
    for name in records.keys() & shown:
        run.figures += [(test, out, figures) for test, figures in records[name].figures["tests"].items()]
    return [row for name in sorted(records) for row in records[name].figures["rows"]]


def _variants(compare: EvaluateSettings, network: str, inputs: str, ratio: float) -> list[tuple[str, str, float]]:
    other_inputs = [*compare.compare_inputs, *(("t1", "t2", "both") if compare.paper_tables else ())]
    networks = [network, *compare.compare_networks, *(("unet",) if compare.paper_tables else ())]
    ratios = [ratio, *compare.compare_ratios, *((2.0, 4.0, 8.0, 16.0) if compare.paper_tables else ())]
    second = [(each, inputs, float(other)) for other in ratios for each in networks]
    return list(dict.fromkeys(second + [(network, each, float(ratio)) for each in other_inputs]))


def cross_validate_recon(
    run: Run,
    cohort: Cohort,
    compare: EvaluateSettings,
    settings: ReconSettings,
    preprocess: PreprocessSettings,
    out: Location,
) -> None:
    variants = _variants(compare, settings.network, settings.inputs, preprocess.ratio)
    if settings.start_from and len({variant[:2] for variant in variants}) > 1:
        raise InputError("--start-from decides the network and its inputs, so they cannot be compared")
    sampled = {ratio: preprocess.model_copy(update={"ratio": ratio}) for *_, ratio in variants}
    prepared = {ratio: cases(run, cohort, each, compare.lesions) for ratio, each in sampled.items()}
    # All variants are scored on the same scans.
    common = set.intersection(*({item.name for item in items} for items in prepared.values()))
    groups = _groups({item.subject for item in prepared[variants[0][2]] if item.name in common}, compare.folds)
    folds = {}
    for network, inputs, ratio in variants:
        items = [item for item in prepared[ratio] if item.name in common]
        for name, held_out in groups.items():
            training = [item.job.exam for item in items if item.subject not in held_out]
            chosen = settings.model_copy(update={"network": network, "inputs": inputs})
            plan = recon_plan(training, chosen, sampled[ratio])
            tests = [item for item in items if item.subject in held_out]
            folds[f"{network}_{inputs}_{ratio:g}x_{name}"] = _Fold(plan, tests, variant_of(plan.card))
    if rows := _run(run, out, folds, list(folds)[: len(groups)]):
        write_recon_tables(run, out, rows, next(iter(folds.values())).labels)


def cross_validate_mapping(
    run: Run, data: Dataset, count: int | None, settings: MappingSettings, out: Location
) -> None:
    folds = {}
    for name, held_out in _groups({template.subject for template in data.templates[: data.samples]}, count).items():
        # The test subjects are taken out altogether: validation would choose the checkpoint by them.
        rest = replace(data, left_out=frozenset(held_out), key=digest(data.key, held_out))
        if not len(rest.indices(held_out=False)):
            rest = replace(rest, templates=tuple(replace(template, validation=False) for template in rest.templates))
        indices = data.where(lambda template: template.subject in held_out)[:MAX_SAMPLES]  # noqa: B023
        folds[name] = _Fold(mapping_plan(rest, settings), [Item("samples", (data, indices), data.key)], {"fold": name})
    if rows := _run(run, out, folds, ()):
        write_map_table(run, out, rows)
