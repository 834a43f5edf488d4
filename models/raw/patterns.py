"""The names of the patterns of lines. This module imports no numpy, so that settings can use it."""

from typing import Literal

Pattern = Literal["spread", "centre", "regular", "integrated"]
"""'regular' is every n-th line with a separate calibration scan, and 'integrated' has the calibration lines in it."""
