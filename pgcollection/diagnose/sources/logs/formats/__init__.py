"""One file for each program whose messages tell of a hang. Each has a `FORMAT`, and is found here.

A marker's first 15 characters are looked up by any 8 of them, so choose text that healthy jobs
rarely print even in part: "operation" would stop the scan at every "iteration".
"""

import importlib
import pkgutil

from pgcollection.diagnose.sources.logs.builder import LogFormat

FORMATS: tuple[LogFormat, ...] = tuple(
    importlib.import_module(f"{__name__}.{module.name}").FORMAT
    for module in pkgutil.iter_modules(__path__)
)
