"""Cross entropy over logits that are split along the vocabulary."""

import torch
import torch.distributed as dist
from megatron.core.parallel_state import (
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        width = logits.size(-1)
        first_token = width * get_tensor_model_parallel_rank()
        is_label = labels[..., None] == first_token + torch.arange(width, device=labels.device)
        peak = logits.amax(-1, keepdim=True)
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=get_tensor_model_parallel_group())
        shifted = logits - peak
        sums = torch.stack([shifted.exp().sum(-1), (shifted * is_label).sum(-1)])
        dist.all_reduce(sums, group=get_tensor_model_parallel_group())
        ctx.save_for_backward(shifted.exp() / sums[0, ..., None] - is_label.float())
        return sums[0].log() - sums[1]

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad[..., None], None


def mean_loss(logits, labels):
    return _CrossEntropy.apply(logits, labels).mean()
