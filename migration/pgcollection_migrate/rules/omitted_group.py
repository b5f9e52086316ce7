from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from pgcollection_migrate.rules import _megatron_calls
from pgcollection_migrate.rules._megatron_calls import MegatronCallRule
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax.nodes import keyword


class OmittedGroup(MegatronCallRule):
    """A function or a class of Megatron takes a group or a collection, and the call passes none.
    Megatron then asks the global grid.

        - gather_from_tensor_model_parallel_region(x)
        + gather_from_tensor_model_parallel_region(x, group=pg_collection.tp)
    """

    code = "PG009"
    name = "omitted-group"

    def search(self, earlier: Iterable[Violation]) -> Iterator[Violation]:
        for name, invocation in self.codebase.calls.into_megatron:
            if omitted := _megatron_calls.surely_omitted(invocation):
                known = self._known_to_version_2.get(name, ())
                was_listed = all(any(item.name in known for item in each) for each in omitted)
                if invocation.call and keyword(invocation.call, None):
                    was_listed &= invocation.scope is invocation.scope.named
                field = omitted[-1][0].field
                yield Violation.of_call(self, invocation, name, field, 2 if was_listed else 3)

    def message(self, violation: Violation) -> str:
        passed = f"`pg_collection.{violation.field}`" if violation.field else "`pg_collection`"
        return f"`{violation.name}` falls back to the global grid; pass it {passed}"

    @cached_property
    def _known_to_version_2(self) -> dict[str, list[str]]:
        """The parameters whose omission an allowlist of that version lists."""
        file = Path(__file__).parents[1] / "allowlist_2_callees.json"
        return dict(json.loads(file.read_bytes()))
