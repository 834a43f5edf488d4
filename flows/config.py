"""The run configuration: one section per stage. Every command and flow is a configuration with one section."""

from contextlib import chdir
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from infra.storage import DiskLocation, locate
from infra.yaml_files import read_yaml
from tasks.anatomy.settings import PreprocessSettings
from tasks.evaluate.settings import EvaluateSettings
from tasks.infer.settings import InferSettings
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.recon.settings import ReconSettings
from tasks.settings import BundleSource, Place, RunOptions, Settings, Several, validated
from tasks.simulate.settings import SimulateSettings

# A heading with nothing under it asks for that stage with its defaults.
_Heading = BeforeValidator(lambda section: {} if section is None else section)


class _Subjects(Settings):
    participant_label: Several[str] = []
    """In place of the run's."""


class PreprocessSection(PreprocessSettings, _Subjects):
    cohort: Place | None = None

    @property
    def settings(self) -> PreprocessSettings:
        return PreprocessSettings(**self.model_dump(include=set(PreprocessSettings.model_fields)))


class SimulateSection(SimulateSettings):
    out: Place | None = None


class ReconSection(ReconSettings, _Subjects):
    cohort: Several[Place] = []
    out: Place | None = None
    preprocess: PreprocessSettings | None = None
    """Default: the settings of the run's `preprocess` section."""


class MappingSection(MappingSettings):
    data: Place | None = None
    out: Place | None = None


class TrainSection(Settings):
    recon: Annotated[ReconSection | None, _Heading] = None
    mapping: Annotated[MappingSection | None, _Heading] = None


class InferSection(InferSettings, _Subjects):
    cohort: Place | None = None
    model: Several[BundleSource] = []
    """Default: the models that this run trains."""


class EvaluateSection(EvaluateSettings, _Subjects):
    cohort: Place | None = None
    data: Place | None = None
    model: Several[BundleSource] = []
    out: Place | None = None
    recon: ReconSettings = ReconSettings.model_construct()
    """How a cross-validation on a cohort trains."""
    preprocess: PreprocessSettings | None = None
    mapping: MappingSettings = MappingSettings.model_construct()
    """How one on simulated data does."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.cross_validate and (self.model or (self.cohort and self.data)):
            raise ValueError("a cross-validation takes a cohort or data, and no model")
        compares = (
            self.folds or self.paper_tables or self.compare_inputs or self.compare_networks or self.compare_ratios
        )
        trains = self.recon != ReconSettings() or self.mapping != MappingSettings()
        if not self.cross_validate and (compares or trains or self.preprocess not in (None, PreprocessSettings())):
            raise ValueError("folds, comparisons, and training and preprocessing settings need cross_validate")
        return self


class RunConfig(RunOptions):
    out: Place
    cohort: Place | None = None
    """For every stage that names none."""
    preprocess: Annotated[PreprocessSection | None, _Heading] = None
    simulate: Annotated[SimulateSection | None, _Heading] = None
    train: TrainSection = TrainSection.model_construct()
    infer: Annotated[InferSection | None, _Heading] = None
    evaluate: Annotated[EvaluateSection | None, _Heading] = None

    @property
    def default_cohort(self) -> str | None:
        return self.cohort or (self.preprocess.cohort if self.preprocess else None)

    @model_validator(mode="after")
    def _inputs_exist(self) -> Self:
        recon, mapping = self.train.recon, self.train.mapping
        if not any((self.preprocess, self.simulate, recon, mapping, self.infer, self.evaluate)):
            raise ValueError("no stage to run; add a section: preprocess, simulate, train, infer or evaluate")
        for name, reader in (("preprocess", self.preprocess), ("train.recon", recon), ("infer", self.infer)):
            if reader and not (reader.cohort or self.default_cohort):
                raise ValueError(f"{name} needs a cohort")
        if mapping and not (mapping.data or self.simulate):
            raise ValueError("train.mapping needs data, or a simulate section")
        for name, user in (("infer", self.infer), ("evaluate", self.evaluate)):
            if user and not (user.model or recon or mapping or getattr(user, "cross_validate", False)):
                raise ValueError(f"{name} needs a model, or a train section")
        if (section := self.evaluate) and not (
            section.cohort or section.data or self.default_cohort or mapping or self.simulate
        ):
            raise ValueError("evaluate needs a cohort or data")
        return self


def single(out: str, options: RunOptions, /, *path: str, settings: Settings | None = None, **inputs: Any) -> RunConfig:
    """The configuration that runs one stage: `path` names its section."""
    section: dict[str, Any] = (settings.model_dump() if settings else {}) | inputs
    for name in reversed(path):
        section = {name: section}
    return validated(RunConfig, options.model_dump() | section | {"out": out}, " ".join(path))


def read_config(place: str, overrides: RunOptions) -> RunConfig:
    """Relative paths are from the file's folder."""
    location = locate(place)
    content = read_yaml(location)
    with chdir(location.parent.url if isinstance(location, DiskLocation) else "."):
        config = validated(RunConfig, content, location)
    return config.model_copy(update=overrides.model_dump(exclude_defaults=True))
