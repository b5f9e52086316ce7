"""Real Megatron models where there is no GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch


@dataclass
class _Process:
    open_blocks: int = 0
    is_gloo_rank: bool = False


_process = _Process()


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
    # Only now: `run_on_ranks` imports this module, and should not cost an import of Megatron.
    from pgcollection.testing.cpu.cuda import cuda_stand_ins
    from pgcollection.testing.cpu.gloo import gloo_for_nccl
    from pgcollection.testing.cpu.training import training_stand_ins
    from pgcollection.testing.cpu.without_te import transformer_engine_stand_ins

    # Unlike is_available(), device_count() does not start the driver.
    on_cpu = _process.is_gloo_rank or torch.cuda.device_count() == 0
    with ExitStack() as stack:
        stack.enter_context(transformer_engine_stand_ins())
        if on_cpu:
            stack.enter_context(cuda_stand_ins())
            stack.enter_context(gloo_for_nccl())
        stack.enter_context(training_stand_ins(on_cpu))
        _process.open_blocks += 1
        try:
            yield
        finally:
            _process.open_blocks -= 1


@contextmanager
def as_gloo_rank() -> Iterator[None]:
    """In a fork, which cannot use its parent's GPU: put the parent's open block on the CPU."""
    _process.is_gloo_rank = True
    with ExitStack() as stack:
        if _process.open_blocks and torch.cuda.device_count() > 0:
            stack.enter_context(megatron_on_cpu())
        yield
