"""The configurations that some Megatron releases get wrong with no error, and their cures.

Each row asks the installed code whether it has the fault, so a fork with the fix passes.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from pgcollection.compat.megatron import release
from pgcollection.compat.patches import Feature

_FEATURE = Feature("Finding the faults that we know of")
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_BATCH = _FEATURE.needs(f"{_P2P}:_batched_p2p_ops")
_EXCHANGE_SHAPES = _FEATURE.needs(f"{_P2P}:P2PCommunicator._communicate_shapes")


class KnownFault(NamedTuple):
    #: Whether a ``TransformerConfig`` would meet the fault.
    applies_to: Callable[[object], bool]
    is_installed: Callable[[], bool]
    problem: str
    remedy: str
    #: Settings that avoid the fault and change no number.
    cure: Mapping[str, bool]


def faults_of(config: object) -> Iterator[str]:
    """What the installed Megatron would get wrong with this config, and how to avoid it."""
    for fault in KNOWN_FAULTS:
        if _meets(config, fault):
            yield f"the installed Megatron {fault.problem}. {fault.remedy}"


def correct_config(config: object) -> None:
    for fault in KNOWN_FAULTS:
        if fault.cure and _meets(config, fault):
            for name, value in fault.cure.items():
                setattr(config, name, value)
            settings = " and ".join(f"{name}={value}" for name, value in fault.cure.items())
            _tell(f"has set {settings}, because the installed Megatron {fault.problem}")


def correct_experts(moe_layer: Any) -> None:
    """Mark the experts as later releases do, so that DDP reduces them on ``expt_dp``."""
    if _meets(moe_layer.config, _EXPERTS_AS_DENSE):
        for parameter in moe_layer.experts.parameters():
            parameter.allreduce = False
        _tell(f"has marked the experts, because the installed Megatron {_EXPERTS_AS_DENSE.problem}")


def _meets(config: object, fault: KnownFault) -> bool:
    return fault.applies_to(config) and _probe(fault.is_installed, fault.problem)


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


def _has_experts_on_their_own_tp(config: object) -> bool:
    tp = getattr(config, "tensor_model_parallel_size", 1)
    return (
        bool(getattr(config, "num_moe_experts", None))
        and getattr(config, "expert_model_parallel_size", 1) == 1
        and getattr(config, "expert_tensor_parallel_size", None) not in (None, tp)
    )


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
    collection_class = types.SimpleNamespace(use_mpu_process_groups=lambda *_, **__: no_groups)
    groups = {"tp_group": types.SimpleNamespace(size=lambda: 1, rank=lambda: 0)}
    if "pg_collection" in inspect.signature(layer_class).parameters:
        groups["pg_collection"] = no_groups
    initialize = _with_globals(layer_class.__init__, ProcessGroupCollection=collection_class)
    layer = layer_class.__new__(layer_class)
    initialize(layer, 1, 1, config=config, init_method=None, is_expert=True, **groups)
    return bool(layer.weight.allreduce)


def _sends_both_ways_to_one_peer(config: object) -> bool:
    """With two stages, the next is also the previous."""
    return (
        getattr(config, "pipeline_model_parallel_size", 1) == 2
        and bool(getattr(config, "virtual_pipeline_model_parallel_size", None))
        and not getattr(config, "use_ring_exchange_p2p", False)
    )


def _batches_tensors(config: object) -> bool:
    return _sends_both_ways_to_one_peer(config) and getattr(config, "batch_p2p_comm", False)


def _batches_shapes(config: object) -> bool:
    if getattr(config, "overlap_p2p_comm", False):  # Each direction then has a call of its own.
        return False
    settings = ("variable_seq_lengths", "mtp_standalone")
    sends_shapes = any(getattr(config, name, False) for name in settings)
    return sends_shapes and _sends_both_ways_to_one_peer(config)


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
    namespace = function.__globals__ | replacements
    copy = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_EXPERTS_AS_DENSE = KnownFault(
    _has_experts_on_their_own_tp,
    _reduces_experts_as_dense,
    "reduces the experts' gradients on the dense data-parallel group when "
    "expert_model_parallel_size is 1, which is the wrong group for this expert tensor "
    "parallelism, so the experts would drift apart",
    "Call patch_megatron() before the model is built, or install megatron-core 0.19.2 or later",
    cure={},
)
KNOWN_FAULTS = (
    _EXPERTS_AS_DENSE,
    KnownFault(
        _batches_tensors,
        _swaps_tensors,
        "swaps activations and gradients between two interleaved pipeline stages when "
        "batch_p2p_comm is on",
        "Set batch_p2p_comm=False, or install megatron-core 0.20.1 or later",
        cure={"batch_p2p_comm": False},
    ),
    KnownFault(
        _batches_shapes,
        _swaps_shapes,
        "swaps the shapes of activations and gradients between two interleaved pipeline stages "
        "when variable_seq_lengths or mtp_standalone is on",
        "Set overlap_p2p_comm=True and batch_p2p_comm=False, use more than two stages, or install "
        "megatron-core 0.20.1 or later",
        cure={"overlap_p2p_comm": True, "batch_p2p_comm": False},
    ),
)
