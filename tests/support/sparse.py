"""One rank's sparse attention under autograd, without a plan or an exchange."""

import torch

from seqshard.mixers.sparse.kernel import Call, attention_backward, attention_forward
from seqshard.parallel.rng import draw_seed


def sparse_attention(query, tokens, blocks, chosen, visibility, scoring, values):
    call = Call(visibility, chosen, scoring, values, draw_seed() if scoring.dropout else 0)
    return _Attention.apply(call, query, tokens, blocks, scoring.sinks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, call, *inputs):
        output, log_sum_exp = attention_forward(call, *inputs)
        ctx.call = call
        ctx.save_for_backward(*inputs, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx, output_gradient):
        return None, *attention_backward(ctx.call, *ctx.saved_tensors, output_gradient)
