"""Which backward pass this thread works for."""

import threading
import weakref
from collections.abc import Callable

from pgcollection.compat import stack
from pgcollection.compat.patches import Feature

_FEATURE = Feature("Following a model's grid into its backward pass")
_GRAPH_TASK = _FEATURE.needs("torch._C:_current_graph_task_id")
_AFTER_BACKWARD = _FEATURE.needs("torch.autograd:Variable._execution_engine.queue_callback")
_RUN_BACKWARD = _FEATURE.needs("torch.autograd:Variable._execution_engine.run_backward")


def is_in_backward() -> bool:
    return bool(_GRAPH_TASK.get()() != -1)


def is_autograds_thread() -> bool:
    """Whether this is one of the threads on which autograd works for others, as on a GPU."""
    return is_in_backward() and threading.current_thread().name.startswith("Dummy")


def waits_for_this_backward(thread: threading.Thread) -> bool:
    """Whether the calling thread runs a backward pass, and ``thread`` stands in a call for one."""
    # The engine does not say whom it works for, and Megatron's pipeline calls it directly.
    frame, (_, engine_call) = stack.top_of(thread.ident), _RUN_BACKWARD.locate()
    return frame is not None and engine_call in frame.f_code.co_names and is_in_backward()


def after_this_backward(finish: Callable[[], None]) -> None:
    """Call ``finish`` once when the running pass ends, also if it fails."""

    def callback() -> None:
        once()

    once = weakref.finalize(callback, finish)  # A pass that fails drops its callbacks uncalled.
    _AFTER_BACKWARD.get()(callback)
