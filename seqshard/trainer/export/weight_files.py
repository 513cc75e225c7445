"""Write a model's weights as `save_pretrained` does, but with only one file's in memory."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from seqshard.patches.state import shadowed
from seqshard.trainer.export.source import write_json
from seqshard.trainer.sharding.collect import Weights

FILE_BYTES = 5 * 10**9
"""A file is larger only if one weight is."""


class StoredWeights:
    """Weights under the names and in the layouts of a checkpoint, a few at a time. `model` gives only the names."""

    def __init__(self, weights: Weights, model: PreTrainedModel, converts: bool = True) -> None:
        """Unless this `converts`, they have the model's own names, which also load."""
        self.weights = weights = weights.only(_stored_names(weights, model, converts).__contains__)
        groups = converted_together(model, weights.layout) if converts else {}
        plain = [name for name in weights.layout if name not in groups]
        self._model, self._names = model, renamed(model, plain) if converts else {name: name for name in plain}
        units = dict.fromkeys(groups.get(name, (name,)) for name in weights.layout)
        self.sizes = {group: sum(weights.layout[name].nbytes for name in group) for group in units}
        """The bytes of each group of the model's weights that is read together."""

    def read(self, group: tuple[str, ...]) -> dict[str, Tensor]:
        state = {name: self.weights.read(name) for name in group}
        if group[0] in self._names:
            return {self._names[name]: one.contiguous() for name, one in state.items()}
        # Some conversions go by the shapes of the model's weights, of which this rank may hold only a part.
        with shadowed(self._model, "get_parameter", self.weights.layout.__getitem__):
            return {name: one.contiguous() for name, one in revert_weight_conversion(self._model, state).items()}


def write_weights(weights: Weights, model: PreTrainedModel, folder: Path, converts: bool = True) -> None:
    """The arguments are as for `StoredWeights`."""
    stored = StoredWeights(weights, model, converts)
    files, contents = list(in_files(stored.sizes)), dict[str, str]()
    paths = [folder / name for name in file_names(len(files))]
    try:
        for path, some in zip(paths, logging.tqdm(files, desc="Writing model shards"), strict=True):
            state = {name: one for group in some for name, one in stored.read(group).items()}
            save_file(state, path, {"format": "pt"})
            contents |= dict.fromkeys(state, path.name)
            del state
    except Exception:  # the caller may write them again, in another way
        for path in paths:
            path.unlink(missing_ok=True)
        raise
    if len(files) > 1:
        count = sum(one.numel() for one in set(stored.weights.layout.values()) if isinstance(one, nn.Parameter))
        metadata = {"total_parameters": count, "total_size": sum(map(tensor_bytes, paths))}
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": metadata, "weight_map": contents})


def without_progress_bar() -> AbstractContextManager[None]:
    """Around a `save_pretrained` that is given no weights, and would show a bar of no files."""
    return shadowed(logging, "tqdm", logging.EmptyTqdm)


def in_files(sizes: dict[Any, int]) -> Iterator[list[Any]]:
    """The keys in their order, as many at a time as fill a file."""
    some, filled = list[Any](), 0
    for key, size in sizes.items():
        if some and filled + size > FILE_BYTES:
            yield some
            some, filled = [], 0
        some.append(key)
        filled += size
    yield some


def file_names(count: int) -> list[str]:
    numbered = [f"model-{place:05}-of-{count:05}.safetensors" for place in range(1, count + 1)]
    return numbered if count > 1 else [SAFE_WEIGHTS_NAME]


def tensor_bytes(path: Path) -> int:
    """A safetensors file is the length of its header, the header, and the tensors."""
    with path.open("rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def converted_together(model: PreTrainedModel, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each weight that is split, joined or transposed on disk, all that take part in that, as q, k and v may."""
    if (conversions := getattr(model, "_weight_conversions", None)) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    converters = [one.reverse_transform() for one in reversed(conversions) if isinstance(one, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for name in names:
        matches = (converter.rename_source_key(name) for converter in converters)
        if target := next((target for target, pattern in matches if pattern is not None), None):
            groups.setdefault(target, []).append(name)
    return {name: tuple(group) for group in groups.values() for name in group}


def _stored_names(weights: Weights, model: PreTrainedModel, converts: bool) -> Collection[str]:
    if not converts:
        firsts = weights.first_names()
        return {name for name, first in firsts.items() if name == first or name not in model.all_tied_weights_keys}
    # transformers tells tied weights from their shared storage.
    stand_ins = {one: torch.empty(1, device="cpu") for one in weights.layout.values()}
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: stand_ins[one] for name, one in weights.layout.items() if name not in ignored}
    return remove_tied_weights_from_state_dict(state, model)


def renamed(model: PreTrainedModel, names: Collection[str]) -> dict[str, str]:
    """All in one call, because a renaming may depend on which other names there are."""
    stand_ins = {torch.empty(0, device="meta"): name for name in names}
    reverted = revert_weight_conversion(model, {name: one for one, name in stand_ins.items()})
    return {stand_ins[one]: name for name, one in reverted.items()}
