"""Reads of the pipeline's stages, and of what else no field of a collection holds."""

import ast
import re

from pgcollection.accessors import ACCESSORS, STAGE_PREDICATES, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.edits import Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules import accessors
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.nodes import called_name, dotted, is_load
from pgcollection_migrate.syntax.scopes import Scope

VIRTUAL_SIZE = "virtual_pipeline_model_parallel_size"
_VIRTUAL_ACCESSOR = "get_virtual_pipeline_model_parallel_world_size"
_CONFIG = re.compile(r"megatron\.core\.(.*\.)?(ModelParallel|(MLA)?Transformer)Config")
_HOLDS_CONFIG = re.compile(r"megatron\.core\..*(Module|Model|Layer|Block)")


class GlobalStagePredicate(accessors.AccessorRule):
    """The global grid is asked whether this rank holds the first stage, the last, or an embedding.

        - if parallel_state.is_pipeline_first_stage():
        + if is_pp_first_stage(pg_collection.pp):

    With `ignore_virtual=False` the answer also depends on the number of virtual stages. In a loop
    over them, as in a `get_model`, that is the loop's bound:

          for i in range(vp_size):
        -     last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=i)
        +     last = is_pp_last_stage(pg_collection.pp) and i == vp_size - 1
    """

    code = "PG003"
    name = "global-stage-predicate"
    words = STAGE_PREDICATES

    def fix(self, violation: Violation) -> Fix | Reason:
        outcome, reads = super().fix(violation), ACCESSORS[violation.name].reads
        if outcome is not reasons.VIRTUAL_STAGE or reads is Reads.IS_MEMBER:
            return outcome
        arguments = accessors.named_arguments(violation.reference) or {}
        stage = dotted(arguments.get("vp_stage"))
        count = stage and self._stage_count(violation, stage)
        if not count or not isinstance(arguments["ignore_virtual"], ast.Constant):
            return outcome
        wanted = "0" if reads is Reads.IS_FIRST else f"{count} - 1"
        text = f"{self.expression(violation)} and {stage} == {wanted}"
        edit = accessors.replacement(violation, text)
        return Fix([edit], hazards=[reasons.CONFIG_AT_HAND]) if edit else reasons.FALLBACK

    def _stage_count(self, violation: Violation, stage: str) -> str | None:
        """The ``count`` of a ``for stage in range(count)`` around the read."""
        function = violation.scope.named
        loops = flow.loops(violation.node, function.node)
        match [loop for loop in loops if dotted(getattr(loop, "target", None)) == stage]:
            case [ast.For(iter=ast.Call(func=ast.Name(id="range"), args=[bound])) as loop]:
                for use in function.uses(stage) + function.uses(dotted(bound)):
                    if not is_load(use) and flow.leads_to(loop.body[0], use):
                        return None
                if called_name(bound) == _VIRTUAL_ACCESSOR:
                    return _virtual_size(self.codebase.hierarchy, violation.scope)
                return dotted(bound)
        return None


class StateWithoutField(MigrationRule):
    """The global grid is asked for something that no field of a collection holds.

    For virtual pipeline stages, use `config.virtual_pipeline_model_parallel_size` and pass
    `vp_stage` down. The Gloo groups and the tensor-and-data group are in the extras that
    `build_process_group_collection` returns.
    """

    code = "PG007"
    name = "global-state-without-field"

    def check(self, reference: Reference) -> Violation | None:
        is_read = reference.call and accessors.is_getter(reference.member)
        if is_read and not accessors.field_of(reference):
            return Violation(self, reference, reference.member)
        return None

    def fix(self, violation: Violation) -> Fix | Reason:
        if "virtual" not in violation.name:
            return reasons.NO_FIELD
        size = _virtual_size(self.codebase.hierarchy, violation.scope)
        if not size or violation.name != _VIRTUAL_ACCESSOR or violation.guards:
            return reasons.VIRTUAL_STAGE
        is_compared = VIRTUAL_SIZE in ast.unparse(tree.statement(violation.node))
        if is_compared or not all(map(is_load, violation.scope.outermost.spelt(VIRTUAL_SIZE))):
            return reasons.VIRTUAL_STAGE  # The read checks the config, or goes into it.
        return Fix([Replace(violation.node, size)], hazards=[reasons.CONFIG_AT_HAND])

    def advice(self, violation: Violation) -> str:
        return "no field holds this, so pass the value in"


def _virtual_size(hierarchy: Hierarchy, scope: Scope) -> str | None:
    """That of the one config in reach: an annotated argument, or that of a Megatron module."""

    def is_config(function: Scope, name: str) -> bool:
        annotation = getattr(function.parameters.get(name), "annotation", None)
        cls = hierarchy.project.resolve(annotation)
        if isinstance(cls, Scope) and cls.is_class:
            return any(map(_CONFIG.fullmatch, hierarchy.outside_bases(cls)))
        return bool(_CONFIG.fullmatch(hierarchy.project.external(annotation).name))

    configs = []
    for function in scope.functions:
        for name, parameter in function.parameters.items():
            is_unchanged = [binding.node for binding in scope.lookup(name)] == [parameter]
            if is_unchanged and not function.default(name) and is_config(function, name):
                configs.append(name)
    method = scope.outermost
    if not configs and method.cls and method.receiver and method.name != "__init__":
        is_module = any(map(_HOLDS_CONFIG.fullmatch, hierarchy.outside_bases(method.cls)))
        stores = hierarchy.attribute(method.cls, "config")
        if is_module and all(is_config(store.scope, dotted(store.value)) for store in stores):
            configs.append(f"{method.receiver}.config")
    return f"{configs[0]}.{VIRTUAL_SIZE}" if len(configs) == 1 else None
