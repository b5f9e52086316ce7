from __future__ import annotations

from collections.abc import Iterable, Iterator

from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.rules._project_calls import ProjectCallRule
from pgcollection_migrate.rules.base import Violation


class OmittedCollection(ProjectCallRule):
    """Code that has a collection calls one of the project's functions that takes one, and does not
    pass it. The callee then falls back to the global grid.

        - loss = mean_loss(output)
        + loss = mean_loss(output, pg_collection=pg_collection)
    """

    code = "PG010"
    name = "omitted-collection"
    since = 2

    def search(self, earlier: Iterable[Violation]) -> Iterator[Violation]:
        for invocation in self.omissions():
            if self._surely_omits(invocation) and self.has_collection(invocation):
                yield self.violation(invocation)

    def _surely_omits(self, invocation: Invocation) -> bool:
        return self.passes(invocation) is False and self.can_be_given_one(invocation)

    def message(self, violation: Violation) -> str:
        return f"`{violation.name}` takes a collection, and is not given the one at hand; pass it"
