"""Calls of the accessors, and the expression on a collection or a config that equals each."""

import ast
import re

from pgcollection import accessors
from pgcollection.accessors import ACCESSORS, STAGE_PREDICATES, Reads
from pgcollection_migrate import reasons
from pgcollection_migrate.analysis.back_ends import may_import_more
from pgcollection_migrate.analysis.classes import Hierarchy
from pgcollection_migrate.analysis.fallbacks import tests_only
from pgcollection_migrate.edits import IMPORT, Fix, Replace
from pgcollection_migrate.reasons import Reason
from pgcollection_migrate.rules.base import MigrationRule, Reference, Violation
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Scope
from pgcollection_migrate.syntax.tree import called_name, constant, dotted, is_load

_GLOBAL_RANK = "$<torch.distributed>.get_global_rank"
_MEMBERS = "$<torch.distributed>.get_process_group_ranks"
_TEMPLATES = {
    Reads.GROUP: "{group}",
    Reads.SIZE: "{group}.size()",
    Reads.RANK: "{group}.rank()",
    Reads.MEMBERS: _MEMBERS + "({group})",
    Reads.FIRST: _GLOBAL_RANK + "({group}, 0)",
    Reads.LAST: _MEMBERS + "({group})[-1]",
    Reads.NEXT: _GLOBAL_RANK + "({group}, ({group}.rank() + 1) % {group}.size())",
    Reads.PREVIOUS: _GLOBAL_RANK + "({group}, ({group}.rank() - 1) % {group}.size())",
    Reads.IS_FIRST: "{group}.rank() == 0",
    Reads.IS_LAST: "{group}.rank() == {group}.size() - 1",
    Reads.IS_MEMBER: "{group} is not None",
}
#: Megatron's own functions of a pipeline group, for a file that can import them.
_PIPELINE_UTILS = {
    Reads.IS_FIRST: "is_pp_first_stage",
    Reads.IS_LAST: "is_pp_last_stage",
    Reads.FIRST: "get_pp_first_rank",
    Reads.LAST: "get_pp_last_rank",
}
_GIVE_GROUPS = (Reads.GROUP, Reads.OTHER)
_ANSWER_EARLY = accessors.ANSWER_BEFORE_GRID | accessors.ANSWER_BEFORE_DISTRIBUTED
VIRTUAL_SIZE = "virtual_pipeline_model_parallel_size"
_VIRTUAL_ACCESSOR = "get_virtual_pipeline_model_parallel_world_size"
_CONFIG = re.compile(r"megatron\.core\.(.*\.)?(ModelParallel|(MLA)?Transformer)Config")
_HOLDS_CONFIG = re.compile(r"megatron\.core\..*(Module|Model|Layer|Block)")


class AccessorRule(MigrationRule):
    """A rule for the calls of those accessors that its ``words`` name."""

    def check(self, reference: Reference) -> Violation | None:
        if reference.call and reference.member in self.words:
            return Violation(self, reference, reference.member, field_of(reference))
        return None

    def fix(self, violation: Violation) -> Fix | Reason:
        if obstacle := _obstacle(violation):
            return obstacle
        parent, field = tree.parent(violation.node), violation.field
        if isinstance(parent, ast.Compare):
            own = re.compile(rf"(.*\.)?(_?pg_collection\.{field}|{field}_group)")
            if any(own.fullmatch(dotted(node)) for node in ast.walk(parent)):
                return reasons.MEANS_THE_GLOBALS  # The comparison would become a tautology.
        edit = _replacement(violation, self.expression(violation))
        if edit is None:
            return reasons.FALLBACK
        is_group = ACCESSORS[violation.name].reads is Reads.GROUP
        asserts = _is_on(violation, "check_initialized")
        if not asserts or (is_group and field in accessors.ASSERTED_OPTIONAL_FIELDS):
            return Fix([edit], needs_grid=asserts, hazards=[reasons.USED_AS_TEST])
        return Fix([edit], needs_grid=violation.name not in _ANSWER_EARLY)

    def expression(self, violation: Violation) -> str:
        """What equals the call, on a collection."""
        reads, group = ACCESSORS[violation.name].reads, f"$groups.{violation.field}"
        has_util = violation.field == "pp" and reads in _PIPELINE_UTILS
        if has_util and may_import_more(self.codebase.project, violation.module):
            return f"$<megatron.core.pipeline_parallel.utils.{_PIPELINE_UTILS[reads]}>({group})"
        return _TEMPLATES[reads].format(group=group)

    def advice(self, violation: Violation) -> str:
        group, reads = f"pg_collection.{violation.field}", ACCESSORS[violation.name].reads
        if _obstacle(violation):
            return f"{'use' if reads in _GIVE_GROUPS else 'ask'} `{group}`"
        return IMPORT.sub(r"\1", f"use `{_TEMPLATES[reads].format(group=group)}`")


class GlobalGroup(AccessorRule):
    """A process group is taken from the global grid. In a job with two grids, the collective that
    follows runs over the wrong ranks, and gives wrong numbers or hangs with no error.

        - group = parallel_state.get_tensor_model_parallel_group()
        + group = pg_collection.tp

    From megatron-core 0.19 the data-parallel accessors span a further axis, GTP, which `dp`,
    `dp_cp` and `expt_dp` do not. The fields that equal them there end in `_gtp_remat`.
    """

    code = "PG001"
    name = "global-group"
    gives_group = True
    words = frozenset(name for name in ACCESSORS if ACCESSORS[name].reads in _GIVE_GROUPS)


class GlobalSizeOrRank(AccessorRule):
    """A size or a rank is taken from the global grid. Ask the group instead.

        - size = parallel_state.get_tensor_model_parallel_world_size()
        + size = pg_collection.tp.size()

    The source, first, last, next and previous ranks are ranks in the whole job, not in the group:

        - source = parallel_state.get_tensor_model_parallel_src_rank()
        + source = torch.distributed.get_global_rank(pg_collection.tp, 0)
    """

    code = "PG002"
    name = "global-size-or-rank"
    words = ACCESSORS.keys() - GlobalGroup.words


class GlobalStagePredicate(AccessorRule):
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
        arguments = _named_arguments(violation.reference) or {}
        stage = dotted(arguments.get("vp_stage"))
        count = stage and self._stage_count(violation, stage)
        if not count or not isinstance(arguments["ignore_virtual"], ast.Constant):
            return outcome
        wanted = "0" if reads is Reads.IS_FIRST else f"{count} - 1"
        text = f"{self.expression(violation)} and {stage} == {wanted}"
        edit = _replacement(violation, text)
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
    text = "`{name}` reaches the global grid; no field holds this, so pass the value in"

    def check(self, reference: Reference) -> Violation | None:
        is_read = reference.call and is_getter(reference.member)
        if is_read and not field_of(reference):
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


def is_portable(field: str | None) -> bool:
    """Whether ``resolve_process_groups`` gives this field on every supported release."""
    return accessors.FIELDS.get(field or "") == 16 or field in accessors.BACKPORTED_FIELDS


def is_getter(name: str) -> bool:
    """An unknown getter belongs to an older release, a later one or a fork."""
    known = name in accessors.NOT_READS or name in accessors.INITIALIZATION_TESTS
    return name in ACCESSORS or (not known and name.startswith(("get_", "is_")))


def field_of(reference: Reference) -> str | None:
    """The field of a collection that a reference to an accessor reads."""
    accessor, arguments = ACCESSORS.get(reference.member), _named_arguments(reference) or {}
    flags = {name: node.value for name, node in arguments.items() if isinstance(node, ast.Constant)}
    field = accessor.field_for(flags) if accessor else None
    return field if field in accessors.FIELDS else None


def _named_arguments(reference: Reference) -> dict[str, ast.expr] | None:
    """An accessor's arguments by name, or None unless all mean the same on every release."""
    call, names = reference.call, accessors.positional_parameters(reference.member)
    if call is None or len(call.args) > len(names) or ast.Starred in map(type, call.args):
        return None
    found = dict(zip(names, call.args, strict=False))
    for item in call.keywords:
        if item.arg is None:
            return None
        found[item.arg] = item.value
    return found


def _replacement(violation: Violation, text: str) -> Replace | None:
    """A fallback for the collection stays, unless it is a conditional as ``fix`` writes them."""
    if not violation.is_guarded_by_collection:
        return Replace(violation.node, text)
    given, choice = dotted(violation.guards[0]), tree.parent(violation.node)
    if not isinstance(choice, ast.IfExp) or not tests_only(choice.test, given):
        return None
    origin = violation.rule.codebase.origins.at(violation.reference.node)
    plain = IMPORT.sub(lambda match: match[1].rpartition(".")[2], text)
    is_same = ast.unparse(choice.body) == plain.replace("$groups", given)
    return Replace(choice, text) if is_same and getattr(origin, "text", "") == given else None


def _obstacle(violation: Violation) -> Reason | None:
    """Why no expression on a group equals the call."""
    accessor, arguments = ACCESSORS[violation.name], _named_arguments(violation.reference)
    if accessor.reads not in _TEMPLATES:
        return reasons.NO_FIELD
    if arguments is None:
        return reasons.ARGUMENTS
    selectors = frozenset().union(*accessor.variants)
    for name, value in arguments.items():
        if name in ("ignore_virtual", "vp_stage", "check_initialized"):
            is_understood = isinstance(value, ast.Constant) or bool(dotted(value))
        else:
            is_understood = isinstance(value, ast.Constant) and name in selectors
        if not is_understood:
            return reasons.ARGUMENTS
    if not _is_on(violation, "ignore_virtual"):
        return reasons.VIRTUAL_STAGE
    return None if is_portable(violation.field) else reasons.NO_FIELD


def _is_on(violation: Violation, flag: str) -> bool:
    """For the flags that are on by default."""
    arguments = _named_arguments(violation.reference) or {}
    return flag not in arguments or bool(constant(arguments[flag]))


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
            if is_unchanged and not function.defaults.get(name) and is_config(function, name):
                configs.append(name)
    method = scope.outermost
    if not configs and method.cls and method.receiver and method.name != "__init__":
        is_module = any(map(_HOLDS_CONFIG.fullmatch, hierarchy.outside_bases(method.cls)))
        stores = hierarchy.attribute(method.cls, "config")
        if is_module and all(is_config(store.scope, dotted(store.value)) for store in stores):
            configs.append(f"{method.receiver}.config")
    return f"{configs[0]}.{VIRTUAL_SIZE}" if len(configs) == 1 else None
