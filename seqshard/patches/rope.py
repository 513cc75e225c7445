"""Position encodings that need more than a shard's own position ids."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError
from seqshard.patches.state import patch_of, shadowed


def position_limit(decoder: nn.Module) -> int | None:
    """Rotary positions have no end, but a table of learned ones has."""
    if any("Rotary" in type(module).__name__ for module in decoder.modules()):
        return None
    return getattr(decoder.config, "max_position_embeddings", None)


def length_dependent_rotaries(decoder: nn.Module) -> list[str]:
    """The names of the dynamic and LongRoPE modules."""
    names = []
    for name, module in decoder.named_modules():
        # A string, or a dict with one for each kind of layer.
        rope_types = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_types or "longrope" in rope_types:
            if "." in name:
                raise UnsupportedModelError(
                    f"{name} ({type(module).__name__}) sets its frequencies by the largest position from inside "
                    "a layer, where it sees only a shard. Choose a static rope_type, such as yarn."
                )
            names.append(name)
        elif rope_types not in ("", "default") and "long_mscale" in str(getattr(module, "config", "")):  # PhiMoE's
            raise UnsupportedModelError(
                f"{name} ({type(module).__name__}) chooses long_mscale by the largest position, which seqshard "
                f"follows only with the rope_type longrope, not {rope_types}. Choose that one."
            )
    return names


@contextmanager
def full_batch_frequencies(decoder: nn.Module, largest_position: float) -> Iterator[None]:
    """Show the rotary modules the full batch's largest position, as one more token that is then dropped."""
    patch = patch_of(decoder)
    rotaries = {name: decoder.get_submodule(name) for name in patch.length_dependent_rotaries}
    with ExitStack() as stack:
        for name, rotary in rotaries.items():
            # Dynamic frequencies live in buffers, which DDP overwrites with rank 0's before each forward.
            for key, value in patch.rotary_states.get(name, {}).items():
                setattr(rotary, key, value.to(getattr(rotary, key)) if isinstance(value, Tensor) else value)
            stack.enter_context(shadowed(rotary, "forward", partial(_extended, rotary.forward, largest_position)))
        yield
    patch.rotary_states = {name: _frequency_state(rotary) for name, rotary in rotaries.items()}


def frequency_limits(decoder: Any) -> set[tuple[str, int]]:
    """Each rope type whose frequencies follow the length, with the length up to which they are the original ones."""
    limits = set()
    for rotary in map(decoder.get_submodule, patch_of(decoder).length_dependent_rotaries):
        settings = rotary.config.rope_parameters
        for parameters in [settings] if isinstance(rotary.rope_type, str) else map(settings.get, rotary.rope_type):
            if parameters["rope_type"] == "longrope":
                limits.add(("longrope", parameters["original_max_position_embeddings"]))
            elif "dynamic" in parameters["rope_type"]:
                limits.add(("dynamic", rotary.original_max_seq_len))
    return limits


@contextmanager
def kept_frequencies(decoder: nn.Module) -> Iterator[None]:
    """Dynamic frequencies remember the longest batch so far. Forwards within this leave no trace in them."""
    patch = patch_of(decoder)
    states, rotaries = patch.rotary_states, map(decoder.get_submodule, patch.length_dependent_rotaries)
    before = [(rotary, dict(vars(rotary)), _frequency_state(rotary)) for rotary in rotaries]
    try:
        yield
    finally:
        patch.rotary_states = states
        for rotary, attributes, state in before:
            vars(rotary).clear()
            vars(rotary).update(attributes)
            for key, value in state.items():
                setattr(rotary, key, value)


def _frequency_state(rotary: nn.Module) -> dict[str, Any]:
    """The buffers, and the numbers that say which length they are for."""
    numbers = {key: value for key, value in vars(rotary).items() if type(value) in (int, float)}
    return {**numbers, **{key: buffer.clone() for key, buffer in rotary.named_buffers(remove_duplicate=False)}}


def _extended(
    forward: Callable[..., tuple[Tensor, ...]],
    largest_position: float,
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    tables = forward(x, F.pad(position_ids, (0, 1), value=largest_position), *args, **kwargs)
    return tuple(table[..., :-1, :] for table in tables)
