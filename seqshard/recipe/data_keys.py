"""A recipe's `data` section."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, TypeAdapter

from seqshard.recipe.yaml_file import read_value
from seqshard.trainer.fields import Count, CountOrZero, Positive, Renames, Section

Format = Literal["auto", "messages", "sharegpt", "alpaca", "completion", "text", "tokens", "files"]
Side = Literal["train", "eval"]
_HAS_KEYS = re.compile(r"\s*(\[.*)?\{[^{}]*:", re.DOTALL)
_MOST_RATIO = 1e6


def _keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class Source(Section):
    """An entry of `data.train` or `data.eval` with keys of its own. For those that it lacks, the section's hold."""

    path: Path
    weight: Positive | None = None
    columns: Renames | None = None
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    format: Annotated[Format, BeforeValidator(_keyword)] | None = None


Entries = Path | Source | tuple[Path | Source, ...]
_SOURCES = TypeAdapter(tuple[Source, ...])


def _from_override(text: str) -> Any:
    """`[a, b]`, or with keys, YAML on one line."""
    if not _HAS_KEYS.match(text):
        is_list = text.startswith("[") and text.endswith("]")
        return [name.strip(" '\"") for name in text[1:-1].split(",")] if is_list else text
    try:
        return read_value(text)
    except (yaml.YAMLError, ValueError) as error:
        problem = getattr(error, "problem", None) or error
        raise ValueError(f"should be YAML, as in '[{{path: a.jsonl, format: text}}, b.jsonl]' ({problem})") from None


def _keys_of(entry: dict[Any, Any]) -> dict[str, Any]:
    keys = {str(key).strip().lower(): value for key, value in entry.items()}
    if len(keys) < len(entry):
        raise ValueError("should not give an entry's key twice, in different spellings")
    if any(":" in key for key in keys):
        raise ValueError("should have a space after each colon, as in {path: a.jsonl}")
    return keys


def _entries(value: Any) -> Entries:
    """A union would put the names of its members into an error's place, and report a mistake once for each."""
    value = _from_override(value) if isinstance(value, str) else value
    given = value if isinstance(value, list | tuple) else [value]
    if not given or not all(isinstance(one, dict | Source) or (isinstance(one, str | Path) and one) for one in given):
        raise ValueError("should be a path or a hub name, an entry such as {path: a.jsonl}, or a list of them")
    keyed = [_keys_of(one) if isinstance(one, dict) else one for one in given]
    # A plain name keeps its place, for the index in an error.
    sources = _SOURCES.validate_python([{"path": "."} if isinstance(one, str | Path) else one for one in keyed])
    entries = [Path(one) if isinstance(one, str | Path) else full for one, full in zip(given, sources, strict=True)]
    return tuple(entries) if len(entries) > 1 else entries[0]


def _as_written(entries: Entries) -> Any:
    if isinstance(entries, tuple):
        return list(map(_as_written, entries))
    return entries.model_dump(mode="json", exclude_none=True) if isinstance(entries, Source) else str(entries)


DataEntries = Annotated[Entries, PlainValidator(_entries), PlainSerializer(_as_written)]


class DataSection(Section):
    train: DataEntries
    eval: DataEntries | None = None
    eval_fraction: Annotated[Positive, Field(lt=1)] | None = None
    train_split: str | None = None
    eval_split: str | None = None
    subset: str | None = None
    revision: str | None = None
    format: Format = "auto"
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

    def sources(self, side: Side) -> list[Source]:
        """Each entry, with only the keys that it has itself."""
        given = getattr(self, side) or ()
        entries = given if isinstance(given, tuple) else (given,)
        return [one if isinstance(one, Source) else Source(path=one) for one in entries]

    def paths(self, side: Side) -> list[Path]:
        """The files, folders, patterns and hub names of `data.train` or `data.eval`."""
        return [source.path for source in self.sources(side)]

    @property
    def shares(self) -> list[float] | None:
        """Of the samples drawn, for each entry of `train`. Rounded, so that 0.1 to 0.3 is the same as 1 to 3."""
        weights = [source.weight for source in self.sources("train") if source.weight is not None]
        if len(weights) < 2:
            return None
        relative = [weight / max(weights) for weight in weights]
        return [float(f"{weight / sum(relative):.12g}") for weight in relative]

    def mistakes(self, method: str, data_method: str) -> Iterator[str]:
        """Keys that are each valid, but not beside the others."""
        if self.eval_split and not self.eval:
            yield "data.eval_split has no dataset. Set data.eval, perhaps to that of data.train."
        if "buffer_tokens" in self.model_fields_set and not self.streaming:
            yield "data.buffer_tokens is only for a stream. Set data.streaming, or remove it."
        if self.eval_fraction and self.eval:
            yield "data.eval and data.eval_fraction both give held-out data. Keep one."
        if self.eval_fraction and self.streaming:
            yield (
                "data.eval_fraction needs all samples before training starts, and data.streaming reads them as it "
                "goes. Set data.eval in its place, or remove data.streaming."
            )
        if self.last_turn_only and data_method != "sft":
            learned = "its own responses" if data_method in ("ppo", "grpo") else "a pair's full responses"
            yield f"data.last_turn_only is for sft. {method} learns from {learned}, and no earlier turn. Remove it."
        formats = {source.format or self.format for source in self.sources("train")}
        if self.last_turn_only and formats <= {"text", "tokens", "files"}:
            yield f"data.last_turn_only is set, but data in the format {min(formats)} has no turns. Remove it."
        renames = {"data.columns": self.columns}
        renames |= {f"columns of {one.path}": one.columns for one in (*self.sources("train"), *self.sources("eval"))}
        for key, columns in renames.items():
            if len(set(names := list((columns or {}).values()))) < len(names):
                yield f"{key} gives two columns the same name. Keep one of them."
        yield from self._weight_mistakes()

    def _weight_mistakes(self) -> Iterator[str]:
        if weighted := [source.path for source in self.sources("eval") if source.weight is not None]:
            yield f"data.eval gives {weighted[0]} a weight, but each held-out sample counts once. Remove it."
        weights = [source.weight for source in self.sources("train") if source.weight is not None]
        if weights and (others := [source.path for source in self.sources("train") if source.weight is None]):
            yield (
                f"data.train has weights, but none for {others[0]}, so its share of the samples is unclear. Give "
                f"every entry one, as in {{path: {others[0]}, weight: 1}}, or none to draw each sample once."
            )
        elif weights and max(weights) > _MOST_RATIO * min(weights):
            yield (
                f"data.train has weights of {max(weights):g} and {min(weights):g}, so one source would hardly ever be "
                "drawn. Bring them within a factor of a million, or remove that source."
            )
