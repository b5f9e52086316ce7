"""Do something to a module as soon as a program imports it, without importing it ourselves."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from pgcollection.compat.overlay import Overlay


@contextlib.contextmanager
def when_imported(name: str, callback: Callable[[], object]) -> Iterator[None]:
    """Call ``callback`` now if the module is loaded, or else when the block has imported it."""
    if name in sys.modules:
        callback()
        yield
        return
    watcher = _ImportWatcher(name, callback)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The program may have reset the list.
            sys.meta_path.remove(watcher)


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._searching or name in sys.modules:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = Overlay(spec.loader, exec_module=partial(self._run, spec.loader))
        return spec

    def _run(self, loader: Any, module: ModuleType) -> None:
        loader.exec_module(module)
        # Python does this only after we return, and `import a.b.c as d` needs it.
        parent, _, child = module.__name__.rpartition(".")
        setattr(sys.modules[parent], child, module)
        self._callback()
