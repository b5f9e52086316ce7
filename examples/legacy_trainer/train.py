"""The training loop, with tensor and data parallelism."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state as ps

from legacy_trainer import loss
from legacy_trainer.data import SEQUENCE_LENGTH, batches
from legacy_trainer.model import build_model, seed_everything


class Trainer:
    def __init__(self, seed=0):
        seed_everything(seed)
        self.model = build_model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        self.data = batches(8, seed)

    def step(self):
        tokens, labels = next(self.data)
        positions = torch.arange(SEQUENCE_LENGTH).cuda().expand_as(tokens)
        future = torch.ones(1, 1, SEQUENCE_LENGTH, SEQUENCE_LENGTH).triu(1).bool().cuda()
        value = loss.mean_loss(self.model(tokens, positions, future), labels)
        self.optimizer.zero_grad()
        value.backward()
        for parameter in self.model.parameters():
            self._average(parameter.grad)
        self.optimizer.step()
        return self._average(value.detach()).item()

    def _average(self, tensor):
        dist.all_reduce(tensor, group=ps.get_data_parallel_group())
        return tensor.div_(ps.get_data_parallel_world_size())


def train(steps):
    trainer = Trainer()
    return [trainer.step() for _ in range(steps)]
