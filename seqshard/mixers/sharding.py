"""Which mixers can leave their KV cache sharded over the SP group in a rollout. Any other's state is replicated."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from torch import Tensor

from seqshard.mixers.attention.mixer import Attention
from seqshard.mixers.attention.sharded_cache import ShardedAttention
from seqshard.mixers.base import LayerState, Mixer, State
from seqshard.mixers.sparse.mixer import SparseAttention
from seqshard.parallel.mesh import Mesh


def is_sharded(mixer: Mixer, name: str, *, of_prompt: bool = True) -> bool:
    """Whether each rank then holds only its share of that tensor of the state, of a prompt or else of a sample."""
    return isinstance(mixer, Attention) or (isinstance(mixer, SparseAttention) and name in mixer.shared and of_prompt)


def with_sharded_cache(mix: Callable[..., Tensor], mesh: Mesh) -> Callable[..., Tensor]:
    """A cache's `mix`, for one forward."""
    layers = count()
    return lambda mixer, *inputs: mix(_sharded(mixer, mesh, layers), *inputs)


def shard_state(state: State, mesh: Mesh) -> State:
    """This rank's part of a prompt's full state."""
    shards, layers = [], count()
    for layer in state:
        mixer, tensors = _sharded(layer.mixer, mesh, layers), dict(layer.tensors)
        for name, full in layer.tensors.items():
            if isinstance(mixer, ShardedAttention):
                tensors[name] = mixer.shard(full).contiguous()
            elif is_sharded(mixer, name):
                tensors[name] = full[mesh.sp_rank :: mesh.sp_size].contiguous()
        shards.append(LayerState(mixer, tensors))
    return shards


def _sharded(mixer: Mixer, mesh: Mesh, attention_layers: "count[int]") -> Mixer:
    if isinstance(mixer, Attention):
        return ShardedAttention(mixer.window, mixer, mesh, next(attention_layers))
    return replace(mixer, cache_mesh=mesh) if isinstance(mixer, SparseAttention) else mixer
