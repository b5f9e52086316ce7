"""How a rule says what to write. The planner works out where the collection comes from.

The texts are templates, in which these stand for something that only the planner knows:

    $groups.tp       a field of a collection that is sure to hold it
    $given           the collection as the caller passed it, which may be None
    $<a.b.name>      something that must be imported
"""

import ast
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from pgcollection_migrate.reasons import Reason

IMPORT = re.compile(r"\$<([\w.]+)>")


class Replace(NamedTuple):
    node: ast.expr
    text: str


class AddArgument(NamedTuple):
    node: ast.Call
    #: Without a name, it is added by position.
    name: str | None
    text: str


class InsertBefore(NamedTuple):
    node: ast.stmt
    text: str


Edit: TypeAlias = Replace | AddArgument | InsertBefore


@dataclasses.dataclass
class Fix:
    edits: Sequence[Edit]
    #: Whether the old code raises without a global grid, as the helper does, and gives no stand-in.
    needs_grid: bool = True
    #: The ways in which the new code may differ from the old.
    hazards: Sequence[Reason] = ()

    def __post_init__(self) -> None:
        texts = " ".join(edit.text for edit in self.edits)
        self.fields = list(dict.fromkeys(re.findall(r"\$groups\.(\w+)", texts)))
        #: Whether the whole collection goes on to other code, which may ask for any field.
        self.hands_on = "$given" in texts
