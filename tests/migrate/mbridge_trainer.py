"""A training script on mbridge, written for the global grid. `fix` migrates it with mbridge."""

import torch
from mbridge.models.llama import LLaMABridge
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import LlamaConfig

VOCABULARY, LENGTH = 64, 16


def forward_step(data, model):
    rows = next(data)
    positions = torch.arange(LENGTH).expand(len(rows), LENGTH)
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()

    def loss_func(logits):
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        return loss, loss.item()

    return model(rows[:, :-1], positions, future), loss_func


def train(steps):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_group().rank())
    starts = torch.randint(VOCABULARY, (2 * steps, 2, 1), generator=generator)
    data = iter((starts + torch.arange(LENGTH + 1)) % VOCABULARY)

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    config.rope_theta = 10000.0
    bridge = LLaMABridge(config, dtype=torch.float32)
    bridge.set_extra_args(masked_softmax_fusion=False, batch_p2p_comm=True)
    bridge.config.finalize_model_grads_func = finalize_model_grads
    model = bridge.get_model(
        wrap_with_ddp=True, bf16=False, ddp_config={"use_distributed_optimizer": False}
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), model)
    layers = [layer.layer_number for layer in model[0].module.decoder.layers]
    results = []
    for _ in range(steps):
        model[0].zero_grad_buffer()
        optimizer.zero_grad()
        forward_backward = get_forward_backward_func()
        losses = forward_backward(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        results.append((losses, float(optimizer.step()[1])))
    return layers, results
