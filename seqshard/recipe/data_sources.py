"""From the entries of `data.train` and `data.eval` to sources, each with the settings that it is read by."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import check_takes
from seqshard.data.files.readers import KINDS
from seqshard.data.files.text_files import COMPRESSIONS
from seqshard.data.mixing import epoch_samples
from seqshard.data.selection import held_out_count
from seqshard.errors import DataError
from seqshard.recipe.data_keys import DataSection, Side, Source

_MOST_REPEATS, _MOST_REPEATED_SAMPLES = 1000, 20_000_000
"""In an epoch, which is packed before training starts."""


@dataclass(frozen=True)
class Wanted:
    """One source."""

    paths: Sequence[Path]
    choice: Choice
    format: str
    columns: dict[str, str]
    own_keys: tuple[str, ...]
    """The keys of the section that its entry takes the place of."""
    name: str
    """As messages show it."""
    label: str
    """As the names of its metrics have it."""


def wanted_sources(data: DataSection) -> list[Wanted]:
    """Those of `data.train` first. A plain list of training data is one source, unless each is to be evaluated."""
    _check_keys_are_taken(data)
    train, held_out = (_of_side(data, side, data.sources(side)) for side in ("train", "eval"))
    if len(train) > 1 and not data.eval_fraction and not any(map(_own_keys, data.sources("train"))):
        first, name = train[0], f"{train[0].paths[0]} and {len(train) - 1:,} more"
        train = [Wanted(data.paths("train"), first.choice, first.format, first.columns, (), name, first.label)]
    return [*train, *held_out]


def _own_keys(source: Source) -> list[str]:
    return list(source.model_dump(exclude_none=True, exclude={"path"}))


def _section_key(key: str, side: Side) -> str:
    return f"{side}_split" if key == "split" else key


def _check_keys_are_taken(data: DataSection) -> None:
    """A key of the section applies to the datasets that lack it, and one of them must take it."""
    sides: tuple[Side, ...] = ("train", "eval")
    for key in ("split", "subset", "revision"):
        heirs: dict[str, list[Path]] = {}
        for side in sides:
            for source in data.sources(side):
                if getattr(source, key):
                    check_takes(key, [source.path], f"The {key} of an entry of data.{side}")
                elif getattr(data, name := _section_key(key, side)):
                    heirs.setdefault(name, []).append(source.path)
        for name, paths in heirs.items():
            check_takes(key, paths, f"data.{name}")


def _of_side(data: DataSection, side: Side, sources: list[Source]) -> list[Wanted]:
    names = _distinct([[str(one.path), _with_details(one, str(one.path), " ")] for one in sources], " #")
    labels = _distinct([list(map(_as_label, _short_names(one))) for one in sources], "_")
    return [
        Wanted(
            [source.path],
            Choice(
                source.subset or data.subset,
                source.revision or data.revision,
                source.split or getattr(data, f"{side}_split"),
                held_out=side == "eval",
                streaming=data.streaming,
            ),
            source.format or data.format,
            (data.columns or {}) if source.columns is None else source.columns,
            tuple(f"data.{_section_key(key, side)}" for key in _own_keys(source) if key != "weight"),
            name,
            label,
        )
        for source, name, label in zip(sources, names, labels, strict=True)
    ]


def _with_details(source: Source, name: str, separator: str) -> str:
    return separator.join(filter(None, [name, source.subset, source.split]))


def _short_names(source: Source) -> list[str]:
    """The shortest first. A pattern is called by what it has beside its wildcards, or else by its folder."""
    path = source.path
    while path.suffix.lower() in KINDS | COMPRESSIONS:
        path = path.with_suffix("")
    parts = [part for part in path.parts if _as_label(part)] or ["data"]
    return [parts[-1], _with_details(source, parts[-1], "_"), _with_details(source, "_".join(parts[-2:]), "_")]


def _as_label(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-")


def _distinct(choices: list[list[str]], separator: str) -> list[str]:
    """For each, the first of its choices that no other has there, or else the shortest with a number."""
    counts, names = [Counter(level) for level in zip(*choices, strict=True)], list[str]()
    for number, own in enumerate(choices, 1):
        unique = (name for name, count in zip(own, counts, strict=True) if count[name] == 1)
        name = next(unique, f"{own[0]}{separator}{number}")
        while name in names:
            name += f"{separator}{number}"
        names.append(name)
    return names


@dataclass(frozen=True)
class Size:
    """Of what a source gives to training."""

    name: str
    samples: int
    tokens: int
    held_out: int = 0


def check_can_hold_out(name: str, samples: int, fraction: float) -> None:
    if held_out_count(samples, fraction) == samples:
        remedy = "Lower it" if samples > 1 else "Name a folder or a pattern of several files as one entry"
        raise DataError(
            f"{name} has {samples:,} sample(s), and data.eval_fraction: {fraction:g} would leave none to train on. "
            f"{remedy}, or set data.eval in its place."
        )


def repeats_of(sizes: Sequence[Size], shares: Sequence[float] | None) -> list[float]:
    """How often an epoch has each source."""
    if shares is None:
        return [1.0] * len(sizes)
    total = epoch_samples([size.samples for size in sizes], shares)
    return [total * share / size.samples for size, share in zip(sizes, shares, strict=True)]


def check_repeats(sizes: Sequence[Size], shares: Sequence[float] | None) -> None:
    repeats = repeats_of(sizes, shares)
    repeated = sum((times - 1) * size.samples for size, times in zip(sizes, repeats, strict=True))
    if max(repeats) > _MOST_REPEATS or repeated > _MOST_REPEATED_SAMPLES:
        slowest, fastest = (sizes[repeats.index(pick(repeats))] for pick in (min, max))
        raise DataError(
            f"By the weights in data.train, an epoch would repeat the {fastest.samples:,} sample(s) of {fastest.name} "
            f"{max(repeats):,.0f} times before it has drawn the {slowest.samples:,} of {slowest.name}. Weights are "
            f"shares of the samples drawn. Lower that of {fastest.name}, take only a part of {slowest.name}, or set "
            "data.streaming, which needs no epoch."
        )


def mix_lines(sizes: Sequence[Size], shares: Sequence[float] | None) -> list[str]:
    repeats = repeats_of(sizes, shares)
    samples = [size.samples * times for size, times in zip(sizes, repeats, strict=True)]
    tokens = [size.tokens * times for size, times in zip(sizes, repeats, strict=True)]
    return [
        f"  {size.name}: {size.samples:,} samples, {size.tokens:,} tokens; {percent(samples[at] / sum(samples))} of "
        f"the samples drawn and {percent(tokens[at] / sum(tokens))} of the tokens; {repeats[at]:,.2f} times an epoch"
        + (f"; {size.held_out:,} more held out" if size.held_out else "")
        for at, size in enumerate(sizes)
    ]


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else f"{share:.4%}"
