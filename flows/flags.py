"""The groups of flags that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from tasks.anatomy.settings import PreprocessSettings
from tasks.settings import RunOptions

Flat = Parameter(name="*")
Options = Annotated[RunOptions, Parameter(name="*", group="Running")]
Preprocess = Annotated[PreprocessSettings, Parameter(name="*", group="Preprocessing")]
Prefect = Annotated[
    bool | None,
    Parameter(group="Running", help="Record the run in Prefect. Default: when PREFECT_API_URL is set."),
]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print JSON.")]
OPTIONS, PREPROCESS = RunOptions.model_construct(), PreprocessSettings.model_construct()
