"""How a rule says what to write. The planner works out where the collection comes from.

The texts are templates, in which these stand for something that only the planner knows:

    $groups.tp       a field of a collection that is sure to hold it
    $given           the collection as the caller passed it, which may be None
    $<a.b.name>      something that must be imported
"""

from __future__ import annotations

import ast
import dataclasses
import re
from typing import TypeAlias

from pgcollection_migrate.reasons import Reason

FIELD = re.compile(r"\$groups\.(\w+)")
IMPORT = re.compile(r"\$<([\w.]+)>")


@dataclasses.dataclass(frozen=True)
class Replace:
    node: ast.expr
    text: str


@dataclasses.dataclass(frozen=True)
class AddArgument:
    """Without a ``name``, it is added by position."""

    node: ast.Call
    name: str | None
    text: str


@dataclasses.dataclass(frozen=True)
class InsertBefore:
    node: ast.stmt
    text: str


Edit: TypeAlias = Replace | AddArgument | InsertBefore


@dataclasses.dataclass(frozen=True)
class Fix:
    edits: tuple[Edit, ...]
    #: Whether the old code raises without a global grid, as the helper does, and gives no stand-in.
    needs_grid: bool = True
    #: The ways in which the new code may differ from the old.
    hazards: tuple[Reason, ...] = ()
    #: Whether the old code can stay, in a conditional expression, for callers that pass nothing.
    allows_conditional: bool = True
    #: The fields that are needed of ``$given``, where the edits hand it on.
    needs: tuple[str, ...] = ()
    #: The variable that the old code already tests, which must be the planner's choice too.
    given: str = ""

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for edit in self.edits for name in FIELD.findall(edit.text)))

    @property
    def uses_collection(self) -> bool:
        return any("$groups" in edit.text or "$given" in edit.text for edit in self.edits)
