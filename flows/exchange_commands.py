"""The commands that exchange scans with other formats."""

from functools import partial
from typing import Annotated

from flows.flags import Flat
from infra.storage import locate
from tasks.export.settings import DicomExportSettings
from tasks.importing.settings import ImportSettings

_IMPORT = ImportSettings.model_construct()


def import_command(source: str, cohort: str, /, *, settings: Annotated[ImportSettings, Flat] = _IMPORT) -> int:
    """Add scans to a BIDS cohort, from a DICOM folder, raw k-space (.h5, .mrd, .cfl) or a MOLED export.

    Example: quickmri import /data/dicom study
    """
    if not (place := locate(source)).identity():
        from tasks.importing.dicom_folder import import_dicom

        return import_dicom(place, locate(cohort), settings, partial(print, flush=True))
    from tasks.importing.stage import import_scan

    print(*import_scan(place, locate(cohort), settings), sep="\n")
    return 0


def export_dicom(out: str, folder: str, /, *, settings: Annotated[DicomExportSettings, Flat]) -> int:
    """Write the images and maps in OUT as new DICOM series of the studies that they were made from.

    Example: quickmri export-dicom results for-pacs --source /data/dicom
    """
    from tasks.export.stage import export_dicom as export
    from tasks.format_1.folders import open_folder

    results = open_folder(locate(out), out=locate(out), work=locate(out) / "work")
    return export(results, locate(folder), settings, partial(print, flush=True))
