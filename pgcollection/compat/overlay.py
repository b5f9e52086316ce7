"""Show one module a changed view of another, while everyone else goes on seeing the real one."""

from typing import Any


class Overlay:
    """A module, or any object, with some attributes replaced."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
