"""A recipe's `data` section."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seqshard.trainer.fields import Count, CountOrZero, DataNames, Positive, Renames, Section


class DataSection(Section):
    train: DataNames
    eval: DataNames | None = None
    eval_fraction: Annotated[Positive, Field(lt=1)] | None = None
    train_split: str | None = None
    eval_split: str | None = None
    subset: str | None = None
    revision: str | None = None
    format: Literal["auto", "messages", "sharegpt", "alpaca", "completion", "text", "tokens", "files"] = "auto"
    columns: Renames | None = None
    max_length: Annotated[Count, Field(ge=2)] = 4096
    packing: bool = True
    overlong: Literal["refuse", "truncate", "split", "drop"] = "refuse"
    skip_invalid: bool = False
    chat_template: Path | None = None
    reasoning: Literal["inline", "drop"] | None = None
    last_turn_only: bool = False
    cache_dir: Path | None = None
    streaming: bool = False
    buffer_tokens: Count = 4_000_000
    workers: CountOrZero = 0

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval or self.eval_fraction)

    def mistakes(self, method: str) -> Iterator[str]:
        """Keys that are each valid, but not beside the others."""
        if self.eval_split and not self.eval:
            yield "data.eval_split has no dataset. Set data.eval, perhaps to that of data.train."
        if "buffer_tokens" in self.model_fields_set and not self.streaming:
            yield "data.buffer_tokens is only for a stream. Set data.streaming, or remove it."
        if len(set(names := list((self.columns or {}).values()))) < len(names):
            yield "data.columns gives two columns the same name. Keep one of them."
