"""Settings of an export to DICOM."""

from tasks.settings import Place, Settings, Several


class DicomExportSettings(Settings):
    source: Place
    """The DICOM folder that holds the scans behind the results. Patient and study are taken from it alone."""
    cohort: Place | None = None
    """The cohort that the results were made from, if it is a manifest or has moved."""
    participant_label: Several[str] = []
    """Only these subjects, with or without 'sub-'."""
