"""A weight updater for vime's Megatron actor, for colocated and for separate engines alike.

Have vime's ``create_weight_updater`` pick this class. In the file of ``--vllm-config``, give each
server group ``overrides: {weight_transfer_config: {backend: pgcollection}}``.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from vime.backends.megatron_utils.update_weight.common import named_params_and_buffers

from pgcollection.sync.vllm import VllmSync


class Updater:
    def __init__(
        self,
        args: Namespace,
        model: Sequence[torch.nn.Module],
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        **unused: object,  # the model's name and quantisation, which the engines tell
    ) -> None:
        self.args, self.model, self.weights_getter = args, model, weights_getter
        self.weight_version = 0
        self.sync: VllmSync | None = None
        self.metrics: dict[str, float] = {}

    def connect_rollout_engines(
        self, engines: Sequence[Any], *lock: object, **gpus: object
    ) -> None:
        """The sync finds out for itself how large each engine is, and on which GPUs."""
        self.disconnect_rollout_engines()
        self.engines = engines

    def disconnect_rollout_engines(self) -> None:
        if self.sync:
            self.sync.close()
        self.sync = None

    def update_weights(self) -> None:
        # Made here, where vime has turned off the allocator that would take its buffers away.
        self.sync = self.sync or VllmSync(
            self.model,
            ProcessGroupCollection.use_mpu_process_groups(),
            engines=[url for url in self.on_engines("get_url") if url],  # further nodes have none
            host=ray.util.get_node_ip_address(),
            bucket_bytes=self.args.update_weight_buffer_size,
        )
        self.metrics["perf/weight_sync_time"] = self.sync.run(self.host_weights()).seconds
        self.weight_version += 1
        self.on_engines("set_weight_version", str(self.weight_version))

    def pop_metrics(self) -> dict[str, float]:
        metrics, self.metrics = self.metrics, {}
        return metrics

    def on_engines(self, method: str, *arguments: str) -> list[Any]:
        """Only the first rank talks to them."""
        engines = self.engines if torch.distributed.get_rank() == 0 else []
        return list(ray.get([getattr(engine, method).remote(*arguments) for engine in engines]))

    def host_weights(self) -> list[dict[str, torch.Tensor]]:
        """vime's pinned copies, under each chunk's own names."""
        # Its keys are global or local names, by its options and release, but always in this order.
        tensors = [tensor for _, tensor in named_params_and_buffers(self.args, self.model)]
        copies = dict(zip(tensors, self.weights_getter().values(), strict=True))
        named = [(*chunk.named_parameters(), *chunk.named_buffers()) for chunk in self.model]
        return [{name: copies[tensor] for name, tensor in own if tensor in copies} for own in named]
