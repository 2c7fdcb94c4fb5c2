"""What a regression returns. Each result is a record of numbers, which holds no solver."""

from fatso_pm.results.bootstrap import Bootstrap
from fatso_pm.results.fit import Band, Fit
from fatso_pm.results.path import Path
from fatso_pm.results.selection import Selection

__all__ = ["Band", "Bootstrap", "Fit", "Path", "Selection"]
