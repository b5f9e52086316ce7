from __future__ import annotations

from collections.abc import Iterable, Iterator

from pgcollection_migrate.analysis.signatures import optional_collection
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules._project_calls import ProjectCallRule
from pgcollection_migrate.rules.base import Reference, Violation
from pgcollection_migrate.syntax.nodes import keyword
from pgcollection_migrate.syntax.scopes import Scope


class NeverPassed(ProjectCallRule):
    """A function takes a collection, and no call in the project passes one. That is as it should be
    for the project's entry points, and for a layer that Megatron builds from a spec. Anywhere else
    the function still runs on the global grid. This is a note, and never fails the check.
    """

    code = "PG014"
    name = "never-passed"
    is_note = True

    def search(self, earlier: Iterable[Violation]) -> Iterator[Violation]:
        for taker in self.codebase.signatures.takers:
            name = optional_collection(taker) or ""
            default = taker.default(name)
            if default and not taker.module.holds_tests and not self._is_passed(taker, name):
                yield Violation(self, Reference(taker.module, default, None), taker.qualname)

    def _is_passed(self, taker: Scope, name: str) -> bool:
        if any(map(self.passes, self.codebase.calls.callers(taker))):
            return True
        if taker.cls is None or taker.name == "__init__":
            return False
        # A method is mostly called on an object whose class cannot be seen.
        return any(keyword(call, name) for _, call in self.codebase.project.calls_of(taker.name))

    def fix(self, violation: Violation) -> Reason:
        return Reason("never-passed", "no caller has a collection", "pass one where it is called")

    def message(self, violation: Violation) -> str:
        return f"`{violation.name}` takes a collection, which no call in the project passes"
