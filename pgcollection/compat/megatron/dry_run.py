"""Run the installed ``initialize_model_parallel`` where it reaches no job, and see what it does.

It runs in a private copy of ``parallel_state``, as rank 0, with a ``torch.distributed`` that only
notes the groups that it is asked for. Each module of Megatron's that it imports, and that can make
groups, is such a copy too.
"""

import builtins
import dataclasses
import functools
import os
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pgcollection.accessors import GROUP_GLOBALS, RANKS_GLOBALS, STATE_GLOBALS
from pgcollection.compat.megatron import release
from pgcollection.compat.overlay import Overlay
from pgcollection.grid.table import FIELDS

# Pure functions that frameworks replace to change the layout. The copy uses the live ones.
_LAYOUT_HOOKS = ("RankGenerator", "generate_masked_orthogonal_rank_groups")
_MAKES_OR_READS_GROUPS = re.compile(
    r"\b(new_group|create_group|split_group)\b|def use_mpu_process_groups"
)


@dataclasses.dataclass(frozen=True)
class _NotedGroup:
    ranks: tuple[int, ...]

    def size(self) -> int:
        return len(self.ranks)

    def rank(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class DryRun:
    created: set[tuple[int, ...]]  #: the ranks of every group of the job
    held: Mapping[str, list[int]]  #: the ranks of rank 0's groups, named as in a plan
    unknown_globals: set[str]  #: those that it sets, and that our tables lack
    #: The collection's fields that are not in our table, each with whether stock sets it.
    unknown_fields: Mapping[str, bool]


def dry_run(world_size: int, arguments: Mapping[str, Any]) -> DryRun:
    created: set[tuple[int, ...]] = set()
    sandbox = _Sandbox(_stand_ins(world_size, created))
    state = vars(sandbox.view_of(release.module("parallel_state")))
    empty = [name for name, value in state.items() if _is_empty(value)]
    with warnings.catch_warnings(action="ignore"):
        state["initialize_model_parallel"](**arguments)
        unknown_fields = _unknown_fields(sandbox)
    changed = {name for name in empty if not _is_empty(state[name])}
    unknown = changed.difference(GROUP_GLOBALS, RANKS_GLOBALS, STATE_GLOBALS)
    return DryRun(created, dict(_held_groups(state)), unknown, unknown_fields)


def _held_groups(state: Mapping[str, Any]) -> Iterator[tuple[str, list[int]]]:
    for name, field in GROUP_GLOBALS.items():
        value = state.get(name)
        if isinstance(value, _NotedGroup):
            yield field, list(value.ranks)
        elif isinstance(value, list | dict):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{field}[{key}]", list(group.ranks)) for key, group in parts if group)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, list | dict) and not value)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _read_only(module: types.ModuleType, **replaced: object) -> Overlay:
    """The module with its queries left as they are, and every other function doing nothing."""
    queries = ("is_", "get_", "device_count")
    kinds = (types.FunctionType, types.BuiltinFunctionType)
    # Not `isinstance`, at which torch's deprecated `reduce_op` object warns.
    functions = [name for name, value in vars(module).items() if type(value) in kinds]
    actions = {name: _nothing for name in functions if not name.startswith(queries)}
    return Overlay(module, **(actions | replaced))


def _stand_ins(world_size: int, created: set[tuple[int, ...]]) -> dict[str, object]:
    import torch  # Only now: the helpers load this module, and importing them imports no torch.

    def new_group(ranks: list[int] | None = None, *args: object, **kwargs: object) -> _NotedGroup:
        group = _NotedGroup(tuple(sorted(range(world_size) if ranks is None else ranks)))
        created.add(group.ranks)
        return group

    distributed = _read_only(
        torch.distributed,
        get_backend=lambda group=None: "nccl",
        get_process_group_ranks=lambda group: list(group.ranks),
        get_rank=lambda group=None: 0,
        get_world_size=lambda group=None: group.size() if group else world_size,
        is_initialized=lambda: True,
        new_group=new_group,
    )
    cuda = _read_only(torch.cuda)
    return {
        "os": Overlay(os, environ=dict(os.environ)),
        "torch": Overlay(torch, distributed=distributed, cuda=cuda),
        "torch.cuda": cuda,
        "torch.distributed": distributed,
    }


class _Sandbox:
    """Imports for the private copies, which lead to the stand-ins and to each other."""

    def __init__(self, stand_ins: dict[str, object]) -> None:
        self._views = stand_ins

    def view_of(self, module: types.ModuleType) -> Any:
        name = module.__name__
        if name not in self._views and name.startswith("megatron.") and _needs_a_copy(module):
            copy = self._views[name] = types.ModuleType(name)
            vars(copy)["__builtins__"] = {**vars(builtins), "__import__": self._import}
            release.run_afresh(module, copy)
            _simplify(vars(copy), vars(module))
        return self._views.get(name, module)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> object:
        module = __import__(name, globals, locals, fromlist, level)
        submodules = {}
        for member in fromlist or ():
            if isinstance(submodule := vars(module).get(member), types.ModuleType):
                submodules[member] = self.view_of(submodule)
        view = self.view_of(module)
        return Overlay(view, **submodules) if submodules else view


@functools.cache
def _needs_a_copy(module: Any) -> bool:
    if hasattr(module, "__path__"):  # A package only passes names on.
        return False
    return bool(
        _MAKES_OR_READS_GROUPS.search(module.__spec__.loader.get_source(module.__name__) or "")
    )


def _simplify(copy: dict[str, Any], live: Mapping[str, Any]) -> None:
    replacements = {
        # A callback is written for the job's own pipelines, and is asked about those.
        "default_embedding_ranks": lambda ranks: sorted({ranks[0], ranks[-1]}),
        "default_position_embedding_ranks": lambda ranks: ranks[:1],
        "_set_global_memory_buffer": _nothing,
        "is_torch_min_version": lambda *args: True,  # It parses a version for every group.
        **{name: live[name] for name in _LAYOUT_HOOKS if name in live},
    }
    if not copy.get("HAVE_EINOPS", True):  # Stock needs it to cut groups in levels. We do not.
        replacements["create_hierarchical_groups"] = _levels_not_compared
    copy.update({name: value for name, value in replacements.items() if name in copy})


def _levels_not_compared(
    rank: int, ranks: list[int], sizes: list[int], **options: object
) -> tuple[list[None], list[None]]:
    return [None] * len(sizes), [None] * len(sizes)


def _unknown_fields(sandbox: _Sandbox) -> dict[str, bool]:
    names = [name for name in release.collection_fields() if name not in FIELDS]
    if not names:
        return {}
    config = sandbox.view_of(release.module("process_groups_config"))
    stock = vars(config.ProcessGroupCollection.use_mpu_process_groups())
    return {name: bool(stock.get(name)) for name in names}
