"""Settings of the regions stage."""

from typing import Self

from pydantic import model_validator

from tasks.settings import Place, Settings, Several


class RegionSettings(Settings):
    atlas: Place | None = None
    """Labels on a template, named by a .tsv file beside them. Default: each subject's dseg, else tissue classes."""
    atlas_template: Place | None = None
    """The T1w that the atlas lies on. Default: ICBM152 2009."""
    prefer: Several[str] = []
    """Entities that choose among several T1w or dseg files, such as acq-mprage or desc-aseg."""
    overwrite: bool = False
    """Replace what was measured with another atlas."""

    @model_validator(mode="after")
    def _template_has_atlas(self) -> Self:
        if self.atlas_template and not self.atlas:
            raise ValueError("atlas_template needs an atlas")
        return self
