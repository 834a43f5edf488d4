"""The run configuration: one section per stage. Every command and flow is a configuration with one section."""

from contextlib import chdir
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, create_model, model_validator

from infra.storage import DiskLocation, locate
from infra.yaml_files import read_yaml
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.options import EvaluateSettings, InferSettings
from tasks.methods.registry import NAMES, profile_of
from tasks.preprocess.settings import ExportSettings
from tasks.regions.settings import RegionSettings
from tasks.settings import BundleSource, Place, RunOptions, Settings, Several, validated
from tasks.simulate.settings import SimulateSettings

Kind = TypeVar("Kind", bound=Settings)
# A heading with nothing under it asks for that stage with its defaults.
_Heading = BeforeValidator(lambda section: {} if section is None else section)
_APPLY_TO_ANY_MODEL = {"ratio", "prefer"}
"""The preprocessing settings that an evaluation may choose. A trained model decides the others."""


def given(settings: Settings | None) -> dict[str, Any]:
    """Return the settings that the user gave, even those that equal their defaults."""
    return settings.model_dump(exclude_unset=True) if settings else {}


def settings_of(section: Settings, kind: type[Kind]) -> Kind:
    """Return the part of a section that a stage takes, without the places and subjects that it runs on."""
    return kind.model_validate({name: value for name, value in given(section).items() if name in kind.model_fields})


class _Subjects(Settings):
    participant_label: Several[str] = []
    """The subjects of this stage, in place of the run's."""


class PreprocessSection(ExportSettings, _Subjects):
    cohort: Place | None = None


class SimulateSection(SimulateSettings):
    out: Place | None = None


class CohortTraining(_Subjects):
    """What the section of a method that trains on cohorts has besides its settings."""

    cohort: Several[Place] = []
    out: Place | None = None
    preprocess: PreprocessSettings | None = None
    """Default: the settings of the run's `preprocess` section."""


class DataTraining(Settings):
    """What the section of a method that trains on a simulated set has besides its settings."""

    data: Place | None = None
    out: Place | None = None


def _training_field(method: str) -> Any:
    profile = profile_of(method)
    inputs = CohortTraining if profile.trains_on == "cohort" else DataTraining
    section = create_model(f"{method.title()}Section", __base__=(profile.training, inputs), __module__=__name__)
    return Annotated[section | None, _Heading], None


_TRAININGS: dict[str, Any] = {name: _training_field(name) for name in NAMES}
TrainSection = create_model("TrainSection", __base__=Settings, **_TRAININGS)
_FOLD_TRAININGS: dict[str, Any] = {
    name: (profile_of(name).training, profile_of(name).training.model_construct()) for name in NAMES
}
_FoldTrainings = create_model("_FoldTrainings", __base__=Settings, **_FOLD_TRAININGS)
"""How a cross-validation trains, under the name of the method."""


class InferSection(InferSettings, _Subjects):
    cohort: Place | None = None
    model: Several[BundleSource] = []
    """Default: the models that this run trains."""


class RegionsSection(RegionSettings, _Subjects):
    cohort: Place | None = None


class EvaluateSection(EvaluateSettings, _FoldTrainings, _Subjects):
    cohort: Place | None = None
    data: Place | None = None
    model: Several[BundleSource] = []
    out: Place | None = None
    preprocess: PreprocessSettings | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.cross_validate and (self.model or (self.cohort and self.data)):
            raise ValueError("a cross-validation takes a cohort or data, and no model")
        trains = any(getattr(self, name).model_dump(exclude_defaults=True) for name in NAMES)
        prepares = self.preprocess and self.preprocess.model_dump(exclude_defaults=True, exclude=_APPLY_TO_ANY_MODEL)
        if not self.cross_validate and (self.folds or trains or prepares):
            raise ValueError("folds, and training and preprocessing settings, need cross_validate")
        return self


class RunConfig(RunOptions):
    out: Place
    cohort: Place | None = None
    """The cohort of every stage that names none."""
    preprocess: Annotated[PreprocessSection | None, _Heading] = None
    simulate: Annotated[SimulateSection | None, _Heading] = None
    train: TrainSection = TrainSection.model_construct()  # type: ignore[assignment]
    infer: Annotated[InferSection | None, _Heading] = None
    regions: Annotated[RegionsSection | None, _Heading] = None
    evaluate: Annotated[EvaluateSection | None, _Heading] = None

    @property
    def default_cohort(self) -> str | None:
        return self.cohort or (self.preprocess.cohort if self.preprocess else None)

    @property
    def trainings(self) -> dict[str, CohortTraining | DataTraining]:
        """The sections under `train`, by the name of their method."""
        return {name: section for name in NAMES if (section := getattr(self.train, name))}

    @property
    def default_data(self) -> str | None:
        """The simulated set that a training names."""
        return next((each.data for each in self.trainings.values() if isinstance(each, DataTraining)), None)

    @model_validator(mode="after")
    def _inputs_exist(self) -> Self:
        if not any((self.preprocess, self.simulate, self.trainings, self.infer, self.regions, self.evaluate)):
            raise ValueError("no stage to run; add a section: preprocess, simulate, train, infer, regions or evaluate")
        trainings = {f"train.{name}": section for name, section in self.trainings.items()}
        readers = {"preprocess": self.preprocess, **trainings, "infer": self.infer, "regions": self.regions}
        for name, reader in readers.items():
            if isinstance(reader, DataTraining):
                if not (reader.data or self.simulate):
                    raise ValueError(f"{name} needs data, or a simulate section")
            elif reader and not (reader.cohort or self.default_cohort):
                raise ValueError(f"{name} needs a cohort")
        for name, user in (("infer", self.infer), ("evaluate", self.evaluate)):
            if user and not (user.model or trainings or getattr(user, "cross_validate", False)):
                raise ValueError(f"{name} needs a model, or a train section")
        if (section := self.evaluate) and not (
            section.cohort or section.data or self.default_cohort or self.default_data or self.simulate
        ):
            raise ValueError("evaluate needs a cohort or data")
        return self


def single(out: str, options: RunOptions, /, *path: str, settings: Settings | None = None, **inputs: Any) -> RunConfig:
    """Return the configuration that runs one stage. `path` names the stage's section."""
    section = given(settings) | inputs
    for name in reversed(path):
        section = {name: section}
    return validated(RunConfig, given(options) | section | {"out": out}, " ".join(path))


def read_config(place: str, overrides: RunOptions) -> RunConfig:
    """Read a run file, whose relative paths start from its own folder. Options that were given override it."""
    location = locate(place)
    content = read_yaml(location)
    with chdir(location.parent.url if isinstance(location, DiskLocation) else "."):
        config = validated(RunConfig, content, location)
    # Prefect's form sends the fields that were left empty too.
    return config.model_copy(
        update={name: value for name, value in given(overrides).items() if value not in (None, [])}
    )
