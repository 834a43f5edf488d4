"""What follows from the methods' profiles: `train METHOD`, and the training flags of `evaluate`."""

from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import App, Parameter
from pydantic import Field, create_model

from flows.config import given, single
from flows.flags import OPTIONS, PREPROCESS, Flat, Options, Prefect, Preprocess
from flows.launch import launch
from tasks.methods.registry import NAMES, profile_of
from tasks.settings import Settings


def _train_command(method: str) -> Callable[..., int]:
    profile = profile_of(method)
    flags: Any = Annotated[profile.training | None, Flat]

    def on_cohorts(
        out: str,
        /,
        *,
        cohort: Annotated[list[str], Parameter(help="Cohorts with full T1w and T2w pairs.")],
        settings: flags = None,
        preprocess: Preprocess = PREPROCESS,
        options: Options = OPTIONS,
        prefect: Prefect = None,
    ) -> int:
        inputs = {"cohort": cohort, "out": out, "preprocess": given(preprocess)}
        return launch(single(out, options, "train", method, settings=settings, **inputs), prefect)

    def on_data(
        out: str,
        /,
        *,
        data: Annotated[str, Parameter(help="The OUT of `quickmri simulate`.")],
        settings: flags = None,
        options: Options = OPTIONS,
        prefect: Prefect = None,
    ) -> int:
        return launch(single(out, options, "train", method, settings=settings, data=data, out=out), prefect)

    command: Callable[..., int] = on_cohorts if profile.trains_on == "cohort" else on_data
    command.__doc__ = profile.help
    return command


train = App(name="train", help="Train a model into OUT/model.")
for _method in NAMES:
    train.command(_train_command(_method), name=_method)

_FOLD_FLAGS: dict[str, Any] = {
    name: (field.annotation, field)
    for method in NAMES
    for name, field in profile_of(method).training.model_fields.items()
    if name != "overwrite"  # `evaluate` has a flag of that name itself.
} | {"network": (str | None, Field(None, description="As for the method's `train` command."))}
FoldSettings = create_model("FoldSettings", __base__=Settings, **_FOLD_FLAGS)
"""The training flags of `evaluate`, before it is known which method they are for."""
