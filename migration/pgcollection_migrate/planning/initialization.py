"""Where a function would fail anyway without a global grid, so that the helper may raise too."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cached_property

from pgcollection import accessors
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.project import RESOLVE
from pgcollection_migrate.edits import Fix, Initialized
from pgcollection_migrate.reasons import Assumption
from pgcollection_migrate.rules.base import Violation
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import called_name
from pgcollection_migrate.syntax.scopes import Scope

_NEEDS_DISTRIBUTED = re.compile(
    r"get_(global_rank|rank|world_size)|all_(gather|reduce|to_all)\w*|barrier|broadcast\w*"
    r"|(gather|reduce|scatter)\w*|i?send|i?recv|new_group"
)


class InitializationProofs:
    """For one function and its closures. ``reads`` are those that nothing overrides."""

    def __init__(
        self,
        codebase: Codebase,
        function: Scope,
        reads: dict[Violation, Fix],
        assumed: frozenset[Assumption],
    ) -> None:
        self._project = codebase.project
        self._function = function
        self._module = function.module
        self._reads = reads
        self._is_assumed = Assumption.GRID_INITIALIZED in assumed

    def has_grid(self, node: ast.AST) -> bool:
        return self._is_assumed or self._is_proven(node, self._need_grid)

    def _raises(self, violation: Violation, fix: Fix) -> bool:
        """Whether the old code raises where there is no grid."""
        if fix.answers_before is Initialized.DISTRIBUTED:
            return self._is_in_job(violation.node)
        return fix.answers_before is Initialized.NOTHING

    @cached_property
    def _need_grid(self) -> set[ast.stmt]:
        nodes: list[ast.AST] = list(self._function.calls_of(RESOLVE))
        for violation, fix in self._reads.items():
            if self._raises(violation, fix):
                # A hand-written fallback counts as a whole, since given nothing it always reads.
                nodes.append(fix.edits[0].node if fix.given else violation.node)
        return self._statements(nodes)

    @cached_property
    def _need_distributed(self) -> set[ast.stmt]:
        calls = []
        for call in self._function.calls:
            if _NEEDS_DISTRIBUTED.fullmatch(called_name(call)):
                name = self._project.external_name(self._module, call.func)
                calls += [call] if name.startswith("torch.distributed.") else []
        return self._statements(calls)

    def _statements(self, nodes: Iterable[ast.AST]) -> set[ast.stmt]:
        module = self._module
        return {module.statement(node) for node in nodes if flow.always_runs(module, node)}

    def _is_in_job(self, node: ast.AST) -> bool:
        """Whether ``torch.distributed`` is initialised whenever the node runs to any purpose."""
        tests = flow.conditions(self._module, node, self._module.scope_of(node).named.node)
        is_shown = any(self._shows_job(test, truth) for test, truth in tests)
        return is_shown or self._is_proven(node, self._need_distributed)

    def _is_proven(self, node: ast.AST, proofs: set[ast.stmt]) -> bool:
        """Whether one of these statements has run before ``node``, or is sure to run after."""
        module, statement = self._module, self._module.statement(node)
        if flow.is_deferred(module, node):
            return False
        function = module.scope_of(statement).named
        pauses = [module.statement(pause) for pause in function.pauses]
        for proof in proofs:
            if flow.is_elif(module, proof) or module.scope_of(proof).named is not function:
                continue
            is_around = proof in module.parents(statement, module.tree)
            is_recent = not any(proof.lineno <= item.lineno < statement.lineno for item in pauses)
            if is_recent and (is_around or flow.precedes(module, proof, statement)):
                return True
        return flow.always_reaches(module, statement, proofs, pauses.__contains__)

    def _shows_job(self, test: ast.expr, truth: bool) -> bool:
        if isinstance(test, ast.Call) and truth:
            name = self._project.external_name(self._module, test.func)
            return name == "torch.distributed.is_initialized"
        if isinstance(test, ast.Compare) and getattr(test.comparators[0], "value", None) == 1:
            is_above_one = isinstance(test.ops[0], ast.Gt if truth else ast.LtE)
            return is_above_one and self._is_size(test.left)
        return False

    def _is_size(self, node: ast.expr) -> bool:
        module = self._module
        bindings = module.scope_of(node).lookup(node.id, node) if isinstance(node, ast.Name) else []
        return all(
            self._project.member_of_state(module, getattr(value, "func", None))
            in accessors.ANSWER_BEFORE_DISTRIBUTED
            for value in [binding.value for binding in bindings] or [node]
        )
