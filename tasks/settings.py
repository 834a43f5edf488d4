"""What all stages' settings share, and the options of a run."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from infra.errors import InputError
from infra.storage import absolute

T = TypeVar("T")

Place = Annotated[str, AfterValidator(absolute)]
"""A path or an s3:// URL."""

SHIPPED_BUNDLES = {
    path.parent.name: str(path.parent) for path in sorted(Path(__file__).parent.glob("shipped/*/bundle.json"))
}
BundleSource = Annotated[str, AfterValidator(lambda source: source if source in SHIPPED_BUNDLES else absolute(source))]
"""The name of a shipped bundle, or a place."""

Several = Annotated[list[T], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]
"""A list, which may be written as its only entry."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        defer_build=True,  # Keeps --help quick, as does `model_construct` for defaults.
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Accept keys as the flags spell them too, and answer a wrong one with the nearest right one."""
        if not isinstance(given, dict):
            return given
        names = {name.lower(): name for name in cls.model_fields}
        known = {}
        for key, value in given.items():
            spelled = str(key).lower().replace("-", "_").replace(" ", "_")
            if spelled not in names:
                nearest = get_close_matches(spelled, names, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"known are {', '.join(names)}"
                raise ValueError(f"unknown setting {key!r}; {hint}")
            if names[spelled] in known:
                raise ValueError(f"{key!r} is given twice")
            known[names[spelled]] = value
        return cls._completed(known)

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """With what a preset implies."""
        return given


def explain(error: ValidationError) -> str:
    """Each mistake as `section.key: cause`."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")]))
        for each in error.errors()[:5]
    )


Model = TypeVar("Model", bound=BaseModel)


def validated(kind: type[Model], content: object, source: object) -> Model:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{source}: {explain(error)}") from None


class RunOptions(Settings):
    """How a run is carried out. None of these makes finished work run again."""

    work: Place | None = None
    """Where preprocessed exams and checkpoints go, to be shared between runs. Default: OUT/work."""
    workers: PositiveInt | None = None
    """Parallel workers. Default: one per core, or what the GPUs can hold."""
    participant_label: Several[str] = []
    """Only these subjects, with or without 'sub-'."""
    dry_run: bool = False
    """List what would run and why, and change nothing."""
    dask_scheduler: str | None = None
    """Address of a Dask scheduler to preprocess on."""
    require_gpu: bool = False
    """Stop at once where Ray has no GPU, in place of using the CPUs."""
    settle_minutes: NonNegativeFloat = 0
    """Leave a subject for a later run while one of its files is younger than this: it may still be arriving."""
    ray_jobs: str | None = None
    """Hand the run to the Ray cluster whose dashboard has this URL, and follow it."""
    item_minutes: PositiveFloat = 30
    """An item that takes longer than this fails. Training has no such limit."""
