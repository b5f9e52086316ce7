"""Megatron's pipeline schedules, which need more than one further argument."""

import ast

from pgcollection_migrate import reasons
from pgcollection_migrate.analysis import values
from pgcollection_migrate.analysis.project import PARAMETER
from pgcollection_migrate.edits import AddArgument, Edit, Fix, InsertBefore
from pgcollection_migrate.rules.accessors import VIRTUAL_SIZE
from pgcollection_migrate.rules.base import Codebase, MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import scope_of
from pgcollection_migrate.syntax.tree import dotted, is_load, keyword

CHOOSER = "get_forward_backward_func"
_COMMUNICATOR = "$<megatron.core.pipeline_parallel.p2p_communication.P2PCommunicator>"
_CONFIG, _P2P = "model_config", "p2p_communicator"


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
    text = "`{name}` runs the pipeline of the global grid; pass it the collection's"
    is_read = False
    since = 2
    words = (
        CHOOSER,
        "forward_backward_no_pipelining",
        "forward_backward_pipelining_with_interleaving",
        "forward_backward_pipelining_without_interleaving",
    )

    def check(self, reference: Reference) -> Violation | None:
        name, call = reference.target.rpartition(".")[2], reference.call
        if not call or name not in self.words or not reference.target.startswith("megatron.core."):
            return None
        if name == CHOOSER and not (call.args or call.keywords):
            return Violation(self, reference, name, "pp")
        if runs := self._runs_without_collection(call):
            all_unpack = all(keyword(run, None) for run in runs)
            return Violation(self, reference, name, "pp", is_newer=all_unpack)
        return None

    def fix(self, violation: Violation) -> Fix | reasons.Reason:
        call = violation.reference.call
        assert call
        runs = self._runs_without_collection(call)
        if len(runs) != 1 or any(map(violation.scope.lookup, (_CONFIG, _P2P))):
            return reasons.SCHEDULE
        run, model, function = runs[0], keyword(runs[0], "model"), scope_of(call)
        if keyword(run, _P2P) or keyword(run, None) or not flow.always_runs(call):
            return reasons.SCHEDULE
        # The model must be a plain name, which has its value before the schedule is chosen.
        name = dotted(model)
        if not (model and name and function.is_function and scope_of(model) is function):
            return reasons.SCHEDULE
        for use in function.uses(name.partition(".")[0]) + function.uses(name):
            if not is_load(use) and tree.start(use) > tree.start(call):
                return reasons.SCHEDULE

        chunk = f"{name}[0] if isinstance({name}, list) else {name}"
        config = f"{_CONFIG} = $<megatron.core.utils.get_model_config>({chunk})"
        edits: list[Edit] = [InsertBefore(flow.head(call), config)]
        if violation.name == CHOOSER and not (call.args or call.keywords):
            edits.append(AddArgument(call, "pp_size", "$groups.pp.size()"))
            edits.append(AddArgument(call, "vp_size", f"{_CONFIG}.{VIRTUAL_SIZE}"))
        # Megatron takes both arguments or neither.
        communicator = f"None if $given is None else {_COMMUNICATOR}($given.pp, {_CONFIG})"
        edits.append(InsertBefore(flow.head(run), f"{_P2P} = {communicator}"))
        return Fix([*edits, AddArgument(run, PARAMETER, "$given"), AddArgument(run, _P2P, _P2P)])

    def _runs_without_collection(self, call: ast.Call) -> list[ast.Call]:
        return [run for run in _runs(self.codebase, call) if PARAMETER not in values.keywords(run)]


def is_forward_step(codebase: Codebase, node: ast.expr) -> bool:
    """Whether a function is handed to a schedule, which only calls it."""
    for call in scope_of(node).outermost.calls_of(*GlobalSchedule.words):
        if codebase.project.external(call.func).name.startswith("megatron.core."):
            steps = [keyword(run, "forward_step_func") for run in _runs(codebase, call)]
            if node in steps:
                return True
    return False


def _runs(codebase: Codebase, call: ast.Call) -> list[ast.Call]:
    """The call itself, or those of the schedule that it chooses."""
    is_choice = codebase.project.external(call.func).name.endswith(CHOOSER)
    return codebase.calls.calls_of_value(call) if is_choice else [call]
