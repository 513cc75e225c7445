"""Read a sample that is tokenized already. Its tokens are taken as they are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqshard.data.document import Document
from seqshard.data.errors import SampleError
from seqshard.data.json_text import decoded

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_KEYS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_TARGET_MASKS)


def read_token_ids(sample: dict[str, Any]) -> Document:
    ids = _integers(sample, "input_ids")
    trained, real = np.ones(len(ids), dtype=bool), _mask(sample, "attention_mask", len(ids))
    if "labels" in sample:
        labels = _integers(sample, "labels", len(ids))
        trained = labels != -100
        if (trained & real & (labels != ids)).any():
            raise SampleError('"labels" must be "input_ids" with -100 where nothing is learned, and not shifted')
    for key in _TARGET_MASKS:
        trained &= _mask(sample, key, len(ids))
    restarts = "position_ids" in sample and (np.diff(_integers(sample, "position_ids", len(ids))[real]) != 1).any()
    if restarts or ("seq_lengths" in sample and len(_integers(sample, "seq_lengths")) > 1):
        raise SampleError("it is several samples packed together, which would attend to each other")
    ids, trained = ids[real], trained[real]
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise SampleError('"input_ids" has a number that is no token id')
    trained[:1] = False
    return Document(ids.astype(np.int32), trained)


def _mask(sample: dict[str, Any], key: str, length: int) -> NDArray[np.bool_]:
    if key not in sample:
        return np.ones(length, dtype=bool)
    values = _integers(sample, key, length)
    if ((values != 0) & (values != 1)).any():
        raise SampleError(f'"{key}" has a value other than 0 and 1')
    return values == 1


def _integers(sample: dict[str, Any], key: str, length: int | None = None) -> NDArray[np.int64]:
    values = decoded(sample[key], key)
    kinds = {int, bool} if "mask" in key else {int}
    try:
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise OverflowError
        numbers = np.array(values, dtype=np.int64)
    except OverflowError:
        raise SampleError(f'"{key}" is not a list of whole numbers') from None
    if length not in (None, len(numbers)):
        raise SampleError(f'"{key}" has {len(numbers):,} values, and "input_ids" {length:,}')
    return numbers
