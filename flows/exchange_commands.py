"""The commands that exchange scans with other formats."""

from typing import Annotated

from flows.flags import Flat
from infra.storage import locate
from tasks.importing.settings import ImportSettings

_IMPORT = ImportSettings.model_construct()


def import_command(file: str, cohort: str, /, *, settings: Annotated[ImportSettings, Flat] = _IMPORT) -> None:
    """Add a MOLED scan from a .Charles or MATLAB file to a BIDS cohort.

    Example: quickmri import scan.Charles study --protocol gre-moled-sage --subject 01
    """
    from tasks.importing.stage import import_scan

    print(*import_scan(locate(file), locate(cohort), settings), sep="\n")
