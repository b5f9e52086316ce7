"""A weight updater for vime's Megatron actor, for colocated and for separate engines alike.

Put this class where the actor picks ``UpdateWeightFromTensor`` or ``UpdateWeightFromDistributed``,
and launch with ``--vllm-weight-transfer-config '{"backend": "pgcollection"}'``.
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

    def connect_rollout_engines(
        self, engines: Sequence[Any], *lock: object, **gpus: object
    ) -> None:
        """The sync finds out for itself how large each engine is, and on which GPUs."""
        self.disconnect_rollout_engines()
        urls = ray.get([engine.get_url.remote() for engine in engines])
        self.urls = [url for url in urls if url]  # an engine's further nodes have none

    def disconnect_rollout_engines(self) -> None:
        if self.sync:
            self.sync.close()
        self.sync = None

    def update_weights(self) -> None:
        # Made here, where vime has turned off the allocator that would take its buffers away.
        self.sync = self.sync or VllmSync(
            self.model,
            ProcessGroupCollection.use_mpu_process_groups(),
            engines=self.urls,
            host=ray.util.get_node_ip_address(),
            bucket_bytes=self.args.update_weight_buffer_size,
        )
        self.report = self.sync.run(self.host_weights())
        self.weight_version += 1

    def host_weights(self) -> list[dict[str, torch.Tensor]]:
        """vime's pinned copies, under each chunk's own names."""
        backup = self.weights_getter()
        copies = {
            tensor: backup[name] for name, tensor in named_params_and_buffers(self.args, self.model)
        }
        named = [(*chunk.named_parameters(), *chunk.named_buffers()) for chunk in self.model]
        return [{name: copies[tensor] for name, tensor in own if tensor in copies} for own in named]
