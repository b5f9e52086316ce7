from __future__ import annotations

import ast

from pgcollection_migrate.analysis.arguments import unpacked_keys
from pgcollection_migrate.analysis.codebase import Codebase
from pgcollection_migrate.analysis.configs import VIRTUAL_SIZE
from pgcollection_migrate.analysis.fallbacks import ANY_FIELD
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.analysis.values import calls_of_value
from pgcollection_migrate.edits import AddArgument, Edit, Fix, InsertBefore
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import flow
from pgcollection_migrate.syntax.nodes import dotted, is_load, keyword
from pgcollection_migrate.syntax.scopes import Module, Scope

CHOOSER = "get_forward_backward_func"
_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)
_COMMUNICATOR = "$<megatron.core.pipeline_parallel.p2p_communication.P2PCommunicator>"
_CONFIG, _P2P = "model_config", "p2p_communicator"
_NO_MODEL = Reason(
    "schedule",
    "the schedule needs the model's config, and no plain `model=` is at hand where it is chosen",
    "choose it with `pp_size` and `vp_size`, and call it with `pg_collection` and "
    "`p2p_communicator=P2PCommunicator(pg_collection.pp, config)`",
)


class GlobalSchedule(MigrationRule):
    """A pipeline schedule is chosen by the global grid, or runs on it. It takes a collection only
    together with a communicator.

        - forward_backward = get_forward_backward_func()
        - forward_backward(model=model, ...)
        + forward_backward = get_forward_backward_func(
        +     pp_size=pg_collection.pp.size(), vp_size=config.virtual_pipeline_model_parallel_size
        + )
        + p2p = P2PCommunicator(pg_collection.pp, config)
        + forward_backward(model=model, ..., pg_collection=pg_collection, p2p_communicator=p2p)
    """

    code = "PG011"
    name = "global-schedule"
    is_read = False
    since = 2
    words = (CHOOSER, *_SCHEDULES)

    def check(self, reference: Reference) -> Violation | None:
        name, call = reference.target.rpartition(".")[2], reference.call
        if not call or name not in self.words or not reference.target.startswith("megatron.core."):
            return None
        is_chosen_globally = name == CHOOSER and not (call.args or call.keywords)
        runs = _runs_without_collection(self.codebase, reference.module, call)
        if not is_chosen_globally and not runs:
            return None
        is_plain = is_chosen_globally or not all(keyword(run, None) for run in runs)
        return Violation(self, reference, name, "pp", later_version=0 if is_plain else 3)

    def fix(self, violation: Violation) -> Fix | Reason:
        module, call = violation.module, violation.reference.call
        assert call
        runs = _runs_without_collection(self.codebase, module, call)
        model = keyword(runs[0], "model") if len(runs) == 1 else None
        if not model or not _is_at_hand(violation, model):
            return _NO_MODEL
        has_names = any(map(violation.scope.lookup, (_CONFIG, _P2P)))
        if has_names or keyword(runs[0], _P2P) or keyword(runs[0], None):
            return _NO_MODEL
        config = f"{_CONFIG} = $<megatron.core.utils.get_model_config>({_first_chunk(model)})"
        edits: list[Edit] = [InsertBefore(flow.head(module, call), config)]
        if violation.name == CHOOSER and not (call.args or call.keywords):
            edits.append(AddArgument(call, "pp_size", "$groups.pp.size()"))
            edits.append(AddArgument(call, "vp_size", f"{_CONFIG}.{VIRTUAL_SIZE}"))
        # Megatron takes both arguments or neither.
        communicator = f"None if $given is None else {_COMMUNICATOR}($given.pp, {_CONFIG})"
        edits.append(InsertBefore(flow.head(module, runs[0]), f"{_P2P} = {communicator}"))
        edits.append(AddArgument(runs[0], PARAMETER, "$given"))
        edits.append(AddArgument(runs[0], _P2P, _P2P))
        return Fix(tuple(edits), allows_conditional=False, needs=(ANY_FIELD,))

    def message(self, violation: Violation) -> str:
        return f"`{violation.name}` runs the pipeline of the global grid; pass it the collection's"


def schedule_runs(codebase: Codebase, function: Scope) -> list[ast.Call]:
    """The calls of Megatron's schedules that a function makes, or chooses the schedule for."""
    module, runs = function.module, []
    for call in function.calls_of(CHOOSER, *_SCHEDULES):
        if codebase.project.external_name(module, call.func).startswith("megatron.core."):
            runs += [run for _, run in _runs(codebase, module, call)]
    return runs


def _runs(codebase: Codebase, module: Module, call: ast.Call) -> list[tuple[Module, ast.Call]]:
    if codebase.project.external_name(module, call.func).endswith(CHOOSER):
        return calls_of_value(codebase.hierarchy, (module, call))
    return [(module, call)]


def _runs_without_collection(codebase: Codebase, module: Module, call: ast.Call) -> list[ast.Call]:
    found = []
    for home, run in _runs(codebase, module, call):
        if not keyword(run, PARAMETER) and PARAMETER not in unpacked_keys(home.scope_of(run), run):
            found.append(run)
    return found


def _is_at_hand(violation: Violation, model: ast.expr) -> bool:
    """Whether the model is a plain name, which has its value before the schedule is chosen."""
    module, function = violation.module, violation.scope
    name = dotted(model.elts[0] if isinstance(model, ast.List) and model.elts else model)
    if not name or not function.is_function or model not in module.walk(function.node):
        return False
    if module.scope_of(model) is not function:
        return False
    for use in function.uses(name.partition(".")[0]) + function.uses(name):
        if not is_load(use) and module.start(use) > module.start(violation.node):
            return False
    return flow.always_runs(module, violation.node)


def _first_chunk(model: ast.expr) -> str:
    if isinstance(model, ast.List):
        return dotted(model.elts[0])
    name = dotted(model)
    return f"{name}[0] if isinstance({name}, list) else {name}"
