"""Settings of `quickmri preprocess`."""

from tasks.anatomy.settings import PreprocessSettings


class ExportSettings(PreprocessSettings):
    overwrite: bool = False
    """Replace images that were made with other settings, from another cohort or by an earlier release."""
