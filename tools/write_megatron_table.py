"""Write the codemod's table of Megatron's functions and classes that concern the global grid.

    python tools/write_megatron_table.py [FOLDER] [--print]

It reads the installed megatron-core, or the one that pip unpacked into FOLDER, and imports neither.

The signatures say which parameters are listed: every optional one that is named as a group or a
collection. The code says which field of the global grid takes a missing one's place. A size or a
rank is listed if it is so replaced, and a function with none of these if it reads the grid anyway.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import gc
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pgcollection.accessors import ACCESSORS, ANSWER_BEFORE_DISTRIBUTED, Reads
from pgcollection_migrate import megatron_tables
from pgcollection_migrate.analysis.calls import Invocation
from pgcollection_migrate.analysis.fallbacks import (
    ANY_FIELD,
    absent,
    fallbacks_in,
    is_group_name,
    missing_groups,
)
from pgcollection_migrate.analysis.project import PARAMETER, Project
from pgcollection_migrate.megatron_tables import GroupParameter
from pgcollection_migrate.releases import Releases
from pgcollection_migrate.rules.accessors import field_of, is_portable
from pgcollection_migrate.rules.base import Codebase, Reference
from pgcollection_migrate.scanner import scan
from pgcollection_migrate.search import each_once
from pgcollection_migrate.syntax import flow, tree
from pgcollection_migrate.syntax.scopes import Module, Scope, opened_by, scope_of
from pgcollection_migrate.syntax.tree import called_name, dotted, is_none, keyword, string, strings

TAKES = {Reads.GROUP: "group", Reads.SIZE: "size", Reads.RANK: "rank"}
#: The schedules need more than an argument, and `build_module` takes any. Each has a rule.
HAVE_OWN_RULE = ("get_forward_backward_func", "forward_backward_", "build_module")


def write_table(distribution: importlib.metadata.Distribution) -> tuple[str, str]:
    """The release, such as "0.21", and the text of its table."""
    with tempfile.TemporaryDirectory() as folder:  # Alone, so that torch counts as outside it.
        package = Path(folder, "megatron")
        package.symlink_to(str(distribution.locate_file("megatron")))
        rows = dict(_rows(package))
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(rows.items()))
    return ".".join(distribution.version.split(".")[:2]), "{\n" + ",\n".join(lines) + "\n}\n"


def _rows(package: Path) -> Iterator[tuple[str, dict[str, object]]]:
    files = [file for part in ("core", "training") for file in (package / part).rglob("*.py")]
    project = Project(map(Module.read, sorted(files)), [package.parent])
    reader = TableReader(Codebase(project, Releases(tuple(megatron_tables.tables()), "")))
    for path, module in project.modules.items():
        if path == package / "core/parallel_state.py" or not project.parses(module):
            continue
        name = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        for node in sorted(module.top.own(ast.FunctionDef, ast.ClassDef), key=tree.start):
            if not node.name.startswith(("_", *HAVE_OWN_RULE)):
                row = reader.row(opened_by(node))
                if row is not None:
                    if _count_definitions(project, node.name) > 1:
                        row["has_namesake"] = True
                    yield f"{name}.{node.name}", row


def _count_definitions(project: Project, name: str) -> int:
    modules = project.mentioning(name)
    bindings = [item for module in modules for item in module.top.bindings.get(name, ())]
    return sum(isinstance(item.node, ast.FunctionDef | ast.ClassDef) for item in bindings)


class TableReader:
    def __init__(self, codebase: Codebase) -> None:
        self.codebase = codebase
        self._known: dict[tuple[Scope, str], GroupParameter | None] = {}
        reads = [violation for violation in scan(codebase) if violation.rule.is_read]
        # `get_all_ranks` only labels the files of a debugging option.
        self._reads = [read for read in reads if read.name != "get_all_ranks"]
        readers = [read.scope.outermost for read in self._reads]
        for call in self.codebase.project.calls_of("build_module"):  # A spec may hold anything.
            readers.append(scope_of(call).outermost)
        self._may_read = self._with_callers(readers, past_fallbacks=True)
        self._must_read = self._with_callers(self._reads_anyway(), past_fallbacks=False)

    def row(self, definition: Scope) -> dict[str, object] | None:
        function = self._initializer(definition) if definition.is_class else definition
        if function is None:
            return None
        found = self._parameters(function, skipped=definition.is_class)
        bodies = self._methods(definition) if definition.is_class else [function]
        may_read = not self._may_read.isdisjoint(bodies)
        has_collection = any(item.name == PARAMETER for item in found)
        is_shown = any(item.field for item in found)
        if not definition.module.is_in_megatron or not (may_read or is_shown):
            # `megatron.training` also hands the collection to callbacks, which may not take it.
            # Where nothing is read, None is not the global grid, so a collection changes results.
            found = [GroupParameter(item.name, item.position, "group") for item in found]
        is_listed = may_read or is_shown or has_collection if found else function in self._must_read
        if not is_listed:
            return None  # A missing group means something else to it, such as the whole job.
        row: dict[str, object] = {}
        if found:
            fields = (vars(item).items() for item in found)
            row["parameters"] = [{k: v for k, v in item if v or k == "position"} for item in fields]
        if definition.is_class and (holds := self._holds(definition)):
            row["holds"] = holds
        if found and (position := function.position("is_expert")) is not None:
            row["is_expert_position"] = position - definition.is_class
        return row

    def _methods(self, cls: Scope) -> list[Scope]:
        return [item for base in self.codebase.hierarchy.ancestors(cls) for item in base.methods]

    def _parameters(self, function: Scope, skipped: int) -> list[GroupParameter]:
        found = []
        for name in function.parameters:
            if not is_none(function.defaults.get(name)):
                continue
            parameter = None
            if name == PARAMETER:
                parameter = GroupParameter(name, None, "collection")
            elif is_group_name(name):
                parameter = self.falls_back(function, name) or GroupParameter(name, None, "group")
            elif name.endswith(("size", "rank")):
                parameter = self.falls_back(function, name)
            if parameter:
                position = function.position(name)
                position = None if position is None else position - skipped
                found.append(dataclasses.replace(parameter, name=name, position=position))
        for call in function.calls_of("get", "pop"):  # as in `kwargs.pop("tp_group", None)`
            name = string(call.args[0]) if call.args else None
            is_of_kwargs = dotted(call.func).startswith("kwargs.") and function.kwargs == "kwargs"
            if is_of_kwargs and name and is_group_name(name):
                found.append(GroupParameter(name, None, "group"))
        return list(dict.fromkeys(found))

    def _reads_anyway(self) -> list[Scope]:
        """The functions with a read that no argument spares, or a call that omits what would."""
        found = []
        for read in self._reads:
            function = read.scope.outermost
            if not read.guarded:
                found.append(function)
                continue
            names = [name for name in map(dotted, read.guards) if name in function.parameters]
            for caller in self._calls_of(function):
                if any(caller.passes(name, function.position(name)) is False for name in names):
                    found.append(caller.scope.outermost)
        return found

    def _with_callers(self, functions: list[Scope], *, past_fallbacks: bool) -> set[Scope]:
        found = list(functions)
        for function in each_once(found):
            for caller in self._calls_of(function):
                if past_fallbacks or not missing_groups(caller.node):
                    found.append(caller.scope.outermost)
        return set(found)

    def _calls_of(self, function: Scope) -> list[Invocation]:
        """Those that run it, and do not just bind it with ``partial``."""
        callers = self.codebase.calls.callers(function) if function.is_function else []
        return [item for item in callers if item.call and item.call.func is item.node]

    def _initializer(self, cls: Scope) -> Scope | None:
        """The first ``__init__`` that names its arguments. A mixin's only hands them on."""
        for base in self.codebase.hierarchy.ancestors(cls):
            init = base.method("__init__")
            if init and (len(init.positional) > 1 or not init.node.args.vararg):
                return init
        return None

    def _holds(self, cls: Scope) -> list[str]:
        """The fields of ``self.pg_collection``, if it is a collection whatever was passed."""
        stores = self.codebase.hierarchy.attribute(cls, PARAMETER)
        if not stores or stores[0].scope.name != "__init__" or not stores[0].value:
            return []
        init, value = stores[0].scope, stores[0].value
        for fallback in fallbacks_in(init, PARAMETER) if dotted(value) == PARAMETER else ():
            if flow.precedes(fallback.statement, value):
                if fallback.listing is None:
                    return [ANY_FIELD]
                # Of a list that depends on the config, the part that is always there.
                lists = [found for node in ast.walk(fallback.listing) if (found := strings(node))]
                return min((found for found in lists if "tp" in found), key=len, default=[])
        return []

    def falls_back(self, function: Scope, name: str) -> GroupParameter | None:
        """What is read from the global grid when this parameter is None."""
        if (function, name) not in self._known:
            self._known[function, name] = None  # It stands in while a recursion is followed.
            found = [*self._read_here(function, name), *self._read_by_callees(function, name)]
            named = [p for p in found if name == f"{p.field}_group".replace("_gtp_remat", "")]
            is_one = len({(item.takes, item.field) for item in found}) == 1
            self._known[function, name] = next(iter(named or (found if is_one else [])), None)
        return self._known[function, name]

    def _read_here(self, function: Scope, name: str) -> Iterator[GroupParameter]:
        aliases = _aliases(function, name)
        for call in function.calls_of(*ACCESSORS):
            tests = list(flow.conditions(call, function.node))
            if any(dotted(item) in aliases for test in tests for item in absent(*test)):
                yield from self._of_accessor(function, name, call, is_unconditional=len(tests) == 1)

    def _of_accessor(
        self, function: Scope, name: str, call: ast.Call, *, is_unconditional: bool
    ) -> Iterator[GroupParameter]:
        accessor = called_name(call)
        target = self.codebase.project.external(call.func).name
        field = field_of(Reference(call.func, call, target))
        takes = "group" if name.endswith("group") else TAKES.get(ACCESSORS[accessor].reads)
        is_assigned = name in map(dotted, getattr(tree.statement(call), "targets", []))
        is_known = takes and field and (is_portable(field) or "gtp" in name)
        if is_known and (is_assigned or takes == "group"):
            answers = keyword(call, "check_initialized") or accessor in ANSWER_BEFORE_DISTRIBUTED
            needs_grid = is_unconditional and not answers
            yield GroupParameter(name, None, takes, field, needs_grid=needs_grid)

    def _read_by_callees(self, function: Scope, name: str) -> Iterator[GroupParameter]:
        module, aliases = function.module, _aliases(function, name)
        for call in function.calls:
            passed = [*call.args, *(item.value for item in call.keywords)]
            if aliases.isdisjoint(map(dotted, passed)):
                continue
            if called_name(call) == "get_tensor_model_parallel_group_if_none":
                # It gives None without a grid, on which all the mappings that communicate fail.
                communicates = module.path.stem == "mappings" and "copy" not in function.name
                yield _as_called(
                    GroupParameter(name, None, "group", "tp", True, communicates), call
                )
                continue
            invocation = self.codebase.calls.at(call.func)
            callee = invocation and invocation.callee
            for item in callee.parameters if isinstance(callee, Scope) else ():
                is_passed = dotted(invocation.argument(item, callee.position(item))) in aliases
                if is_passed and (inner := self.falls_back(callee, item)):
                    is_at_top = tree.parent(tree.statement(call)) is function.node
                    needs_grid = inner.needs_grid and is_at_top and flow.always_runs(call)
                    yield _as_called(dataclasses.replace(inner, needs_grid=needs_grid), call)


def _aliases(function: Scope, name: str) -> set[str]:
    """The parameter, and the attributes that are set to it."""
    bindings = function.bindings.items()
    return {name} | {
        key for key, found in bindings if "." in key and dotted(found[0].value) == name
    }


def _as_called(parameter: GroupParameter, call: ast.Call) -> GroupParameter:
    """Settle whether the group is the expert one, if the call does."""
    flag = keyword(call, "is_expert")
    if not parameter.follows_is_expert or not isinstance(flag, ast.Constant | None):
        return parameter
    field = "expt_tp" if flag and flag.value else "tp"
    return dataclasses.replace(parameter, field=field, follows_is_expert=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="default: the installed megatron-core")
    parser.add_argument("--print", action="store_true", help="print the table, and write nothing")
    arguments = parser.parse_args()
    gc.disable()  # Tracing the syntax trees would double the run time.
    path = [arguments.folder] if arguments.folder else sys.path
    for distribution in importlib.metadata.distributions(name="megatron-core", path=path):
        release, text = write_table(distribution)
        if arguments.print:
            print(text, end="")
        else:
            (megatron_tables.FOLDER / f"{release}.json").write_text(text)
        return
    parser.error("megatron-core is not installed there")


if __name__ == "__main__":
    main()
