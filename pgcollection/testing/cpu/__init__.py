"""Real Megatron models where there is no GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec

import torch

from pgcollection.testing.cpu import cuda, gloo, training, without_te

_is_gloo_rank = False


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    """Let Megatron's models, optimizers and training loop run on Gloo, with no GPU.

    Inside the block, what Megatron asks of CUDA is served by the CPU. In a process that sees a GPU
    those stand-ins are off, so one script serves both machines, but the ranks of `run_on_ranks`
    always use the CPU. On either, the gaps that Megatron has without Transformer Engine are filled.
    The effect is process-wide, is inherited by forked ranks, nests, and is undone at exit. The call
    is not collective.

    Returns:
        A context manager.

    Raises:
        SystemExit: From Megatron's argument parser, naming each flag that cannot work here.

    Example:
        ```python
        from pgcollection import initialize_model_parallel
        from pgcollection.testing import megatron_on_cpu
        from tiny_gpt import Trainer

        with megatron_on_cpu():
            initialize_model_parallel(tensor_model_parallel_size=2)
            loss, gradient_norm = Trainer().step()
        ```
    """
    with ExitStack() as stack:
        if find_spec("transformer_engine") is None:
            stack.enter_context(without_te.FEATURE.applied())
        # Unlike is_available(), device_count() does not start the driver.
        if _is_gloo_rank or torch.cuda.device_count() == 0:
            stack.enter_context(cuda.stand_ins())
            stack.enter_context(gloo.FEATURE.applied())
        stack.enter_context(training.FEATURE.applied())
        yield


def as_gloo_rank() -> AbstractContextManager[None]:
    """In a fork, which cannot use its parent's GPU: put the parent's open block on the CPU."""
    global _is_gloo_rank
    _is_gloo_rank = True
    return megatron_on_cpu() if training.FEATURE.users and not cuda.FEATURE.users else nullcontext()
