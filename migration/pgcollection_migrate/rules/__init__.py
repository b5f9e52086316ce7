"""The rules. Each file of this package is loaded, so none needs registering."""

import functools
import importlib
import pkgutil

from pgcollection_migrate.errors import UsageError
from pgcollection_migrate.rules.base import MigrationRule


@functools.cache
def all_rules() -> list[type[MigrationRule]]:
    """In the order of their codes."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    classes = [MigrationRule]
    for rule in classes:  # The list grows.
        classes += rule.__subclasses__()
    return sorted((rule for rule in {*classes} if "code" in vars(rule)), key=lambda rule: rule.code)


def find_rule(code: str) -> type[MigrationRule]:
    for rule in all_rules():
        if code.upper() == rule.code or code == rule.name:
            return rule
    codes = ", ".join(rule.code for rule in all_rules())
    raise UsageError(f"{code!r} is not a code; they are {codes}")
