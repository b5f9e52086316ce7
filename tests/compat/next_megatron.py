"""Use pgcollection on copies of Megatron that each have one change. Argument: a scratch folder.

The changes are of the kinds that Megatron has announced. This process never imports Megatron, so
that each of its forks can import another.
"""

import ast
import importlib.util
import multiprocessing
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (once, for all the forks)

import pgcollection

INSTALLED = Path(importlib.util.find_spec("megatron").submodule_search_locations[0])
STATE, CONFIG = "parallel_state.py", "process_groups_config.py"


class Copy:
    def __init__(self, folder):
        shutil.copytree(INSTALLED, folder / "megatron", copy_function=os.symlink)
        self.core = folder / "megatron/core"

    def read(self, name):
        return (self.core / name).read_text()

    def write(self, name, text):
        (self.core / name).unlink(missing_ok=True)  # Never through the link.
        for stale in self.core.glob(f"__pycache__/{Path(name).stem}.*"):
            stale.unlink()
        (self.core / name).write_text(text)

    def replace(self, name, old, new):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def append(self, name, text):
        self.write(name, f"{self.read(name)}\n{text}")

    def set_body(self, name, function, body):
        """Or, given None, delete the function."""
        tree = ast.parse(self.read(name))
        (node,) = (each for each in tree.body if getattr(each, "name", None) == function)
        if body is None:
            tree.body.remove(node)
        else:
            node.body = ast.parse(body).body
        self.write(name, ast.unparse(tree))


def buffer_in_utils(copy):
    for function in ("_set", "get", "destroy"):
        copy.set_body(STATE, f"{function}_global_memory_buffer", None)
    copy.replace(STATE, "    _set_global_memory_buffer()\n", "")
    copy.replace(STATE, "    global _GLOBAL_MEMORY_BUFFER\n", "")
    copy.replace(STATE, "    _GLOBAL_MEMORY_BUFFER = None", "    destroy_global_memory_buffer()")
    copy.replace(STATE, "\n_GLOBAL_MEMORY_BUFFER = None", "")
    names = "destroy_global_memory_buffer, get_global_memory_buffer"
    copy.replace(STATE, "import GlobalMemoryBuffer", f"import {names}")
    copy.append(
        "utils.py",
        """
import functools

@functools.cache
def get_global_memory_buffer():
    return GlobalMemoryBuffer()

def destroy_global_memory_buffer():
    get_global_memory_buffer.cache_clear()
""",
    )


def own_builder(copy):
    """The groups are made in another module, and parallel_state only registers them."""
    copy.write("grid_builder.py", copy.read(STATE))
    copy.replace("grid_builder.py", "ProcessGroupCollection.use_mpu_process_groups()", "None")
    copy.append(
        "grid_builder.py",
        """
_EMPTY = [name for name, value in globals().items() if name[:2] != "__" and value is None]

def build_process_group_collection(**arguments):
    initialize_model_parallel(**arguments)
    made = {name: globals()[name] for name in _EMPTY}
    globals().update(dict.fromkeys(_EMPTY))
    return made
""",
    )
    body = """
arguments = dict(locals())
from .grid_builder import build_process_group_collection
globals().update(build_process_group_collection(**arguments))
"""
    copy.set_body(STATE, "initialize_model_parallel", body)


def own_warning_class(copy):
    copy.append(CONFIG, "class ProcessGroupFallbackWarning(FutureWarning): pass")
    copy.replace(CONFIG, "(message, FutureWarning,", "(message, ProcessGroupFallbackWarning,")


def own_helpers(copy):
    own_warning_class(copy)
    warn = "        warnings.warn('from the globals', ProcessGroupFallbackWarning, stacklevel=2)\n"
    copy.replace(CONFIG, "        pg_to_func = {", f"{warn}        pg_to_func = {{")
    copy.append(
        CONFIG,
        """
def resolve_process_groups(pg_collection, *, owner, required):
    return pg_collection or ProcessGroupCollection.use_mpu_process_groups(list(required))
""",
    )


def a_name_is_gone(copy):
    copy.replace(STATE, "_global_process_group_list", "_groups_made")


def everything_works():
    from megatron.core import parallel_state

    from tiny_gpt import Trainer

    def stock_steps():
        parallel_state.initialize_model_parallel(2)
        step = Trainer().step()
        check_warnings()
        parallel_state.destroy_model_parallel()
        return step

    stock = stock_steps()
    grid = pgcollection.build_process_group_collection(2)
    with pgcollection.use_process_groups(*grid):
        assert Trainer().step() == stock
    with pgcollection.patch_megatron(share_communicators=True):
        assert Trainer(grid[0]).step() == stock
        groups = parallel_state.initialize_model_parallel(2)
        assert groups.tp is groups.mp and Trainer().step() == stock
        with warnings.catch_warnings(record=True, action="always") as caught:
            type(groups).use_mpu_process_groups(["tp"])
        assert len(caught) == 1
    buffer = pgcollection.get_global_memory_buffer()
    assert parallel_state.get_global_memory_buffer() is buffer
    pgcollection.destroy_global_memory_buffer()
    assert pgcollection.get_global_memory_buffer() is not buffer


def check_warnings():
    from megatron.core import process_groups_config as theirs

    ours = pgcollection.ProcessGroupFallbackWarning
    fallbacks = [
        lambda: pgcollection.resolve_process_groups(None, owner="ours", required=("tp",)),
        lambda: theirs.warn_process_group_deprecation("theirs"),
    ]
    for category in (ours, getattr(theirs, ours.__name__, ours)):
        for fallback in fallbacks:
            with warnings.catch_warnings(action="error", category=category):
                warnings.warn("of something else", FutureWarning, stacklevel=1)
                with pytest.raises(FutureWarning):
                    fallback()


def stock_builds_instead():
    import torch.distributed as dist
    from megatron.core import parallel_state

    gone = "needs megatron.core.parallel_state._global_process_group_list"
    with pytest.raises(pgcollection.GridError, match=gone):
        pgcollection.initialize_model_parallel(2)
    assert not parallel_state.is_initialized() and dist.get_pg_count() == 1
    with pytest.warns(match=f"{gone}.* Stock Megatron builds"), pgcollection.patch_megatron():
        parallel_state.initialize_model_parallel(2)
    assert parallel_state.get_tensor_model_parallel_world_size() == 2
    grid = pgcollection.build_process_group_collection(2)
    pgcollection.destroy_process_group_collection(*grid)


CHANGES = {
    buffer_in_utils: everything_works,
    own_builder: everything_works,
    own_warning_class: everything_works,
    own_helpers: everything_works,
    a_name_is_gone: stock_builds_instead,
}


def try_change(change, folder):
    change(Copy(folder))
    sys.modules.pop("megatron", None)
    sys.path.insert(0, str(folder))
    from pgcollection.testing import megatron_on_cpu, run_on_ranks

    with megatron_on_cpu():
        assert sys.modules["megatron.core"].__file__.startswith(str(folder))
        run_on_ranks(CHANGES[change], 2, timeout=300)
    print("passed", change.__name__)


if __name__ == "__main__":
    for change in CHANGES:
        arguments = (change, Path(sys.argv[1], change.__name__))
        fork = multiprocessing.get_context("fork").Process(target=try_change, args=arguments)
        fork.start()
        fork.join()
