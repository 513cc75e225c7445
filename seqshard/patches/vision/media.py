"""Match a batch's images, videos and sounds with their placeholder tokens, and compute its multimodal positions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.documents import Documents, whole_if_possible
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.vision.encoder import IMAGE, KINDS_ARGUMENT, NOUNS, PIXELS, REMEDY, TEXT, Item, Origin, Run, Shown
from seqshard.unread import PIXEL_ARGUMENTS

NO_ROW = -1


@dataclass(frozen=True, eq=False)
class Media:
    """A batch's items, every one of which has its placeholders."""

    items: list[Item]
    """In the order of their first placeholders."""
    rows: Tensor
    """For each token: its row among all the items' features, or `NO_ROW`. Equal items may share the first one's."""
    kinds: Tensor
    """For each of the batch's real tokens: `TEXT`, or its item's kind."""
    ids: Tensor | None = None
    homes: dict[Origin, int] = field(default_factory=dict)
    """The document of each image, video and sound."""

    @property
    def edges(self) -> Tensor:
        """Where each item's rows start, and where the last one's end."""
        return torch.tensor([0, *accumulate(item.work.tokens for item in self.items)], device="cpu")

    def item_numbers(self, rows: Tensor) -> Tensor:
        return torch.bucketize(rows, self.edges, right=True) - 1

    @property
    def encoded(self) -> list[Item]:
        """The items whose features some token takes."""
        return [self.items[at] for at in self.item_numbers(self.rows[self.rows != NO_ROW]).unique().tolist()]


def media_arguments(family: VisionFamily, config: Any) -> frozenset[str]:
    names = {name for encoder in family.encoders(config) for name in encoder.arguments}
    return frozenset({KINDS_ARGUMENT, *names, *filter(None, [family.block_argument(config)])} if names else ())


def check_takes_media(model: Any, arguments: dict[str, Any], known: frozenset[str]) -> None:
    """Before any other argument is blamed, such as the token types that come with an image."""
    if name := next((name for name in arguments.keys() - known if name in PIXEL_ARGUMENTS or _is_medium(name)), None):
        taken = [NOUNS[kind] + "s" * (kind == IMAGE) for kind, pixels in PIXELS.items() if pixels in known]
        what = f"takes only {' and '.join(taken)} beside text" if taken else "trains on text only"
        raise BatchError(
            f"{type(model).__name__} {what} in seqshard, and the batch has {name}. docs/support.md says which "
            "media each model takes."
        )


def find_media(family: VisionFamily, config: Any, arguments: dict[str, Any], documents: Documents) -> Media:
    encoders = family.encoders(config)
    has_pixels = any(name in arguments for name in PIXELS.values())
    is_placed = documents.positions.ndim == 2 or not family.multimodal_positions
    if "inputs_embeds" in arguments and not has_pixels and is_placed:
        # The caller has put in the features, and computed the positions.
        return Media([], torch.full_like(documents.slots, NO_ROW), torch.full_like(documents.slots, TEXT))
    if has_pixels and "input_ids" not in arguments and KINDS_ARGUMENT not in arguments:
        raise BatchError(f"inputs_embeds does not show where the images go. Pass the processor's {KINDS_ARGUMENT}.")
    ids = documents.real(arguments["input_ids"]) if "input_ids" in arguments else None
    kinds = _token_kinds(family, config, arguments, ids, documents)
    if (kinds[documents.holes] != TEXT).any():
        raise BatchError("attention_mask hides some of an image's or a video's placeholders. Set it to 1 for them.")

    runs, placed, homes = _runs(kinds, documents), list[tuple[Item, Tensor]](), dict[Origin, int]()
    for encoder in encoders:
        items = encoder.items(arguments)
        encoder.check_placeholders(items, [run for run in runs if run.kind in encoder.kinds])
        for kind in encoder.kinds:
            matched = _matched([item for item in items if item.kind == kind], kinds, kind, documents)
            homes.update(_homes(matched, documents))
            for _, group in groupby(matched, lambda pair: homes[pair[0].origin]):
                own, places = zip(*group, strict=True)
                placed += zip(encoder.in_one_document(list(own)), places, strict=True)
    placed.sort(key=lambda pair: int(pair[1][0]))
    rows = torch.full_like(documents.slots, NO_ROW)
    if placed:
        tokens = torch.cat([own for _, own in placed])
        rows[tokens] = torch.arange(len(tokens), device="cpu")
    return Media([item for item, _ in placed], rows, kinds, ids, homes)


def join(parts: Sequence[Media]) -> Media:
    """Of documents that follow each other."""
    starts, none = accumulate((int(part.edges[-1]) for part in parts), initial=0), torch.zeros(0, dtype=torch.long)
    rows = [part.rows + start * (part.rows != NO_ROW) for part, start in zip(parts, starts, strict=False)]
    kinds = torch.cat([none, *(part.kinds for part in parts)])
    return Media([item for part in parts for item in part.items], torch.cat([none, *rows]), kinds)


def with_multimodal_positions(documents: Documents, media: Media, family: VisionFamily, host: Any) -> Documents:
    """Each document gets the positions that the stock model would give it alone, unless the batch brought its own.

    Position ids with a single axis only shift those.
    """
    if documents.positions.ndim == 2 or not family.multimodal_positions:
        return documents
    by_document: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for origin, document in media.homes.items():
        for name, value in origin.settings.items():
            by_document[document][name].append(value)
    positions, attended = documents.positions[:, None].repeat(1, 3), ~documents.is_hole
    offsets, edges = documents.offsets(family.hole_position({}) or 0), [0, *accumulate(documents.lengths)]
    for document, settings in by_document.items():
        span = slice(edges[document], edges[document + 1])
        ids = None if media.ids is None else media.ids[None, span]
        shown = Shown(ids, media.kinds[None, span], attended[None, span], dict(settings))
        own = whole_if_possible(family.encoders(host.config)[0].positions(host, shown))
        shift = documents.positions[span] - offsets[span]
        positions = positions.to(torch.promote_types(positions.dtype, own.dtype))
        positions[span] = own + shift[:, None]
    largest = positions.max().item() if media.items else documents.largest_position
    return replace(documents, positions=positions, largest_position=largest)


def with_blocks(documents: Documents, family: VisionFamily, config: Any, arguments: dict[str, Any]) -> Documents:
    """Each run of tokens that are marked as an image's or a video's becomes a block, if the model has such."""
    if (name := family.block_argument(config)) is None or name not in arguments:
        return documents
    kinds = torch.tensor(list(family.placeholders(config)), device="cpu")
    marked, starts, stops = _stretches(torch.isin(documents.real(arguments[name]).long(), kinds), documents)
    return replace(documents, blocks=torch.stack([starts, stops], 1)[marked])


def _is_medium(name: str) -> bool:
    return name.startswith(("pixel_values", "image_p", "input_values", "audio_input", "image_grid", "video_grid"))


def _token_kinds(
    family: VisionFamily, config: Any, arguments: dict[str, Any], ids: Tensor | None, documents: Documents
) -> Tensor:
    by_id = None if ids is None else family.token_kinds(config, ids, documents.starts)
    marked = documents.real(arguments[KINDS_ARGUMENT]).long() if KINDS_ARGUMENT in arguments else None
    needs_pixels = family.multimodal_positions and all(encoder.needs_pixels for encoder in family.encoders(config))
    if by_id is not None and not needs_pixels:
        # Such a model goes by the ids alone, and without pixels it takes a placeholder for text.
        is_meant = by_id == marked if marked is not None else torch.zeros_like(documents.starts)
        for kind in (kind for kind, name in PIXELS.items() if name in arguments):
            is_meant |= by_id == kind
        return by_id * is_meant
    if marked is None:
        return torch.full_like(documents.slots, TEXT) if by_id is None else by_id
    # A placeholder that is marked as text is text: a model may well have written one.
    known = torch.tensor(list(family.placeholders(config)), device="cpu")
    if not (fits := (marked == TEXT) | (torch.isin(marked, known) if by_id is None else marked == by_id)).all():
        raise BatchError(
            f"{KINDS_ARGUMENT} marks a token as {int(marked[~fits][0])} that is no such placeholder (1 is an "
            "image's, 2 a video's). Pad and pack it along with input_ids, or leave it out."
        )
    return marked


def _stretches(values: Tensor, documents: Documents) -> tuple[Tensor, Tensor, Tensor]:
    """The value, start and stop of each stretch of equal ones within a document."""
    opens = documents.starts.clone()
    opens[1:] |= values[1:] != values[:-1]
    starts = opens.nonzero()[:, 0]
    return values[starts], starts, torch.cat([starts[1:], torch.full_like(starts[:1], len(values))])


def _runs(kinds: Tensor, documents: Documents) -> list[Run]:
    runs = torch.stack(_stretches(kinds, documents), 1)
    return [
        Run(kind, stop - start, _place(kind, stop - start, start, documents))
        for kind, start, stop in runs[runs[:, 0] != TEXT].tolist()
    ]


def _place(kind: int, count: int, token: int, documents: Documents) -> str:
    row, column = divmod(int(documents.slots[token]), documents.shape[1])
    return f"{count} {NOUNS[kind]} placeholders at row {row}, column {column}"


def _matched(items: list[Item], kinds: Tensor, kind: int, documents: Documents) -> list[tuple[Item, Tensor]]:
    tokens, sizes = (kinds == kind).nonzero()[:, 0], [item.work.tokens for item in items]
    if len(tokens) > sum(sizes):
        place = _place(kind, len(tokens) - sum(sizes), int(tokens[sum(sizes)]), documents)
        raise BatchError(f"There are {place} and after it, but {PIXELS[kind]} has nothing left for them. {REMEDY}")
    if len(tokens) < sum(sizes):
        short = next(item for item, end in zip(items, accumulate(sizes), strict=True) if end > len(tokens))
        raise BatchError(
            f"The batch lacks placeholder tokens for {short.origin.name}: it has {len(tokens)} for the "
            f"{sum(sizes)} features of {PIXELS[kind]}. {REMEDY}"
        )
    return list(zip(items, tokens.split(sizes), strict=True)) if items else []


def _homes(placed: list[tuple[Item, Tensor]], documents: Documents) -> dict[Origin, int]:
    homes: dict[Origin, int] = {}
    numbers = documents.starts.cumsum(0) - 1 if placed else None
    for item, tokens in placed:
        assert numbers is not None
        home = homes.setdefault(item.origin, int(numbers[tokens[0]]))
        if home != int(numbers[tokens[-1]]):
            beyond = tokens[numbers[tokens] != home]
            place = _place(item.kind, len(beyond), int(beyond[0]), documents)
            raise BatchError(f"The {place} continue {item.origin.name} from an earlier document. {REMEDY}")
    return homes
