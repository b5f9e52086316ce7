"""The configurations that some Megatron releases get wrong with no error, and their cures.

Each is confirmed by running the installed code, so a fork with the fix is left alone.
"""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature, copy_function

_FEATURE = Feature("Finding the faults that we know of")
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_BATCH = _FEATURE.needs(f"{_P2P}:_batched_p2p_ops")
_EXCHANGE_SHAPES = _FEATURE.needs(f"{_P2P}:P2PCommunicator._communicate_shapes")


class _Fault(NamedTuple):
    is_installed: Callable[[], bool]
    problem: str
    remedy: str
    #: Settings that avoid the fault and change no number.
    cure: Mapping[str, bool]


def faults_of(config: object) -> Iterator[str]:
    """What the installed Megatron would get wrong with this config, and how to avoid it."""
    for fault in _met_by(config):
        yield f"the installed Megatron {fault.problem}. {fault.remedy}"


def correct_config(config: object) -> None:
    for fault in _met_by(config):
        for name, value in fault.cure.items():
            setattr(config, name, value)
            _tell(f"has set {name}={value}, because the installed Megatron {fault.problem}")


def correct_experts(moe_layer: Any) -> None:
    """Mark the experts as later releases do, so that DDP reduces them on ``expt_dp``."""
    if _EXPERTS_AS_DENSE in _met_by(moe_layer.config):
        for parameter in moe_layer.experts.parameters():
            parameter.allreduce = False
        _tell(f"has marked the experts, because the installed Megatron {_EXPERTS_AS_DENSE.problem}")


def _met_by(config: object) -> list[_Fault]:
    def setting(name: str) -> Any:
        return getattr(config, name, None)

    faults = []
    tp, expert_tp = setting("tensor_model_parallel_size"), setting("expert_tensor_parallel_size")
    has_only_local_experts = (
        setting("num_moe_experts") and setting("expert_model_parallel_size") == 1
    )
    if has_only_local_experts and expert_tp not in (None, tp):
        faults.append(_EXPERTS_AS_DENSE)
    # With two interleaved stages, the next is also the previous.
    if (
        setting("pipeline_model_parallel_size") == 2
        and setting("virtual_pipeline_model_parallel_size")
        and not setting("use_ring_exchange_p2p")
    ):
        if setting("batch_p2p_comm"):
            faults.append(_SWAPPED_TENSORS)
        sends_shapes = setting("variable_seq_lengths") or setting("mtp_standalone")
        if sends_shapes and not setting("overlap_p2p_comm"):  # That has a call for each direction.
            faults.append(_SWAPPED_SHAPES)
    return [fault for fault in faults if _probe(fault.is_installed, fault.problem)]


@functools.cache
def _probe(is_installed: Callable[[], bool], problem: str) -> bool:
    try:
        return is_installed()
    except Exception as error:  # A fork has changed that code, which is no reason to stop its job.
        _tell(f"cannot tell whether the installed Megatron {problem}: {error}")
        return False


@functools.cache
def _tell(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger("pgcollection").warning("pgcollection %s.", message)


def _reduces_experts_as_dense() -> bool:
    """Build one tiny expert layer, and see on which group it asks DDP to reduce it."""
    config = release.module("model_parallel_config").ModelParallelConfig(
        tensor_model_parallel_size=2,
        expert_tensor_parallel_size=1,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    layer_class = release.module("tensor_parallel.layers").ColumnParallelLinear
    # The layer must not read the global grid, whichever way this release has of asking for groups.
    no_groups = release.collection_class()(**dict.fromkeys(release.collection_fields()))
    collection_class = SimpleNamespace(use_mpu_process_groups=lambda *_, **__: no_groups)
    groups = {"tp_group": SimpleNamespace(size=lambda: 1, rank=lambda: 0)}
    if "pg_collection" in inspect.signature(layer_class).parameters:
        groups["pg_collection"] = no_groups
    initialize = _with_globals(layer_class.__init__, ProcessGroupCollection=collection_class)
    layer = layer_class.__new__(layer_class)
    initialize(layer, 1, 1, config=config, init_method=None, is_expert=True, **groups)
    return bool(layer.weight.allreduce)


def _swaps_tensors() -> bool:
    tensors = ("tensor_send_prev", "tensor_recv_prev", "tensor_send_next", "tensor_recv_next")
    peers = {"prev_pipeline_rank": "prev", "next_pipeline_rank": "next"}
    return _swaps_directions(_BATCH.get(), **dict.fromkeys(tensors, 0), **peers, group=None)


def _swaps_shapes() -> bool:
    communicator, tensor = mock.Mock(prev_rank="prev", next_rank="next"), mock.Mock()
    communicator.config.use_ring_exchange_p2p = False
    return _swaps_directions(_EXCHANGE_SHAPES.get(), communicator, tensor, tensor, True, True)


def _swaps_directions(function: Callable[..., object], /, *args: object, **kwargs: object) -> bool:
    """Run a copy of the function on a torch that only records, and read its batch of operations.

    Messages between two ranks are matched in order. So if the first send goes forward, the first
    receive must be the one from the previous stage.
    """
    torch = mock.MagicMock()
    batched = _with_globals(_BATCH.get(), torch=torch)
    _with_globals(function, torch=torch, _batched_p2p_ops=batched)(*args, **kwargs)
    first_peer: dict[object, str] = {}
    for call in torch.distributed.P2POp.call_args_list:
        operation, _, peer = call.args[:3]
        first_peer.setdefault(operation, peer)
    return first_peer[torch.distributed.isend] == first_peer[torch.distributed.irecv]


def _with_globals(function: Any, **replacements: object) -> Callable[..., object]:
    """A copy of the function that sees these names replaced. No other code is affected."""
    function = inspect.unwrap(function)
    return copy_function(function, function.__globals__ | replacements)


_EXPERTS_AS_DENSE = _Fault(
    _reduces_experts_as_dense,
    "reduces the experts' gradients on the dense data-parallel group when "
    "expert_model_parallel_size is 1, which is the wrong group for this expert tensor "
    "parallelism, so the experts would drift apart",
    "Call patch_megatron() before the model is built, or install megatron-core 0.19.2 or later",
    cure={},
)
_SWAPPED_TENSORS = _Fault(
    _swaps_tensors,
    "swaps activations and gradients between two interleaved pipeline stages when batch_p2p_comm "
    "is on",
    "Set batch_p2p_comm=False, or install megatron-core 0.20.1 or later",
    cure={"batch_p2p_comm": False},
)
_SWAPPED_SHAPES = _Fault(
    _swaps_shapes,
    "swaps the shapes of activations and gradients between two interleaved pipeline stages when "
    "variable_seq_lengths or mtp_standalone is on",
    "Set overlap_p2p_comm=True and batch_p2p_comm=False, use more than two stages, or install "
    "megatron-core 0.20.1 or later",
    cure={"overlap_p2p_comm": True, "batch_p2p_comm": False},
)
