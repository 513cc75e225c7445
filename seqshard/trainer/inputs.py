"""What a recipe trains on: the model's tokenizer or processor, the packed rows, and their collator."""

import shutil
import zlib
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, ProcessorMixin

from seqshard.data.chat import ChatEncoder
from seqshard.data.document import Document
from seqshard.data.errors import DataError
from seqshard.data.loading import load_corpus
from seqshard.data.packing import Row, collate_rows, pack
from seqshard.trainer.recipe import Recipe, RecipeError

_VISION_PACKAGES = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}


def load_pretrained(auto_class: Any, recipe: Recipe, **options: Any) -> Any:
    name = recipe.model.name
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise RecipeError(
            f"model.name {name!r} cannot be loaded ({reason}). Give a hub name, or a folder with a "
            "transformers model and its tokenizer or processor."
        ) from None


class Inputs:
    """Construction talks to no other rank. `processor` is the tokenizer of a model without `vision`."""

    collator: Callable[[Sequence[Row]], dict[str, Tensor]]

    def __init__(self, recipe: Recipe, vision: bool, say: Callable[[str], None]) -> None:
        self._recipe, self._say = recipe, say
        self._store = recipe.output_dir / ".seqshard-media"
        self.processor = _load_processor(recipe) if vision else load_pretrained(AutoTokenizer, recipe)
        if (template := recipe.data.chat_template) is not None:
            try:
                self.processor.chat_template = template.read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise RecipeError(f"data.chat_template cannot be read: {error}.") from None
        encoder_for = self._prepare_vision() if vision else self._prepare_text()
        self.train_rows = self._rows(recipe.data.train, encoder_for)
        self.eval_rows = None if recipe.data.eval is None else self._rows(recipe.data.eval, encoder_for)

    def _prepare_text(self) -> Callable[[Path], ChatEncoder]:
        self.collator = collate_rows
        return lambda path: ChatEncoder(self.processor)

    def _prepare_vision(self) -> Callable[[Path], ChatEncoder]:
        # These need the vision extra.
        from seqshard.data.media import MediaReader
        from seqshard.data.sizing import Budget
        from seqshard.data.sources import Sources
        from seqshard.data.vision import VisionCollator, VisionEncoder

        keys = self._recipe.vision
        budget = Budget(keys.image_pixels, keys.frame_pixels, keys.video_fps, keys.max_frames)
        reader = MediaReader(self.processor, budget, keys.max_source_pixels)
        self.collator = VisionCollator(reader)
        return lambda path: VisionEncoder(reader, Sources(path.parent, self._store, keys.allow_urls))

    def _rows(self, path: Path, encoder_for: Callable[[Path], ChatEncoder]) -> list[Row]:
        data = self._recipe.data
        corpus = load_corpus(path, encoder_for(path), data.max_length, data.overlong, data.skip_invalid, data.workers)
        rows = pack(corpus.documents, data.max_length) if data.packing else [[one] for one in corpus.documents]
        self._say(f"{corpus.summary()}; {len(rows):,} rows")
        return rows

    def documents(self) -> list[Document]:
        return [document for row in self.train_rows + (self.eval_rows or []) for document in row]

    def check_tokens(self, vocabulary: int, position_limit: int | None) -> None:
        documents = self.documents()
        if (largest := max(document.ids.max() for document in documents)) >= vocabulary:
            raise RecipeError(
                f"The tokenizer gives the id {largest}, but the model's vocabulary has {vocabulary} tokens. "
                "Resize the model's embeddings, or save it with its own tokenizer."
            )
        if position_limit is not None and (longest := max(map(len, documents))) > position_limit:
            raise RecipeError(
                f"A sample has {longest:,} tokens, but the model has learned only {position_limit:,} positions. "
                f"Set data.max_length to {position_limit} or less."
            )

    def train_order(self, step_rows: int) -> Any:
        """A sampler over `train_rows` for steps of so many rows, or None for the Trainer's own order."""
        return None

    def sample_logs(self) -> dict[str, int]:
        """What has been done to samples that were invalid or too long, for the training log."""
        return {}

    def fingerprint(self) -> str:
        """Equal for equal training rows, on any rank, machine and mesh."""
        checksum = 0
        for document in self.documents():
            digests = [file.digest for placed in document.media for file in placed.medium.files]
            checksum = zlib.crc32(b"".join([document.ids.tobytes(), *digests]), checksum)
        return f"{checksum:08x}"

    def check_same_on_all_ranks(self) -> None:
        """A rank that alone skipped a sample would take another number of steps, and the others would wait."""
        checksums: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(checksums, self.fingerprint())
        if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
            raise DataError(
                f"Ranks 0 and {others[0]} loaded different samples from {self._recipe.data.train} or data.eval. Give "
                "every machine the same files, and set data.skip_invalid: false to see any that one cannot read."
            )

    def remove_stored_media(self) -> None:
        """Downloads are kept after a failure, for the next try, but are no part of a checkpoint."""
        shutil.rmtree(self._store, ignore_errors=True)


def _load_processor(recipe: Recipe) -> Any:
    if missing := [package for module, package in _VISION_PACKAGES.items() if find_spec(module) is None]:
        raise RecipeError(
            f"{recipe.model.name} is a vision-language model, which needs {' and '.join(missing)}. Install "
            "seqshard's vision extra (in a checkout: pip install '.[vision]')."
        )
    processor = load_pretrained(AutoProcessor, recipe)
    if not isinstance(processor, ProcessorMixin):
        raise RecipeError(f"{recipe.model.name} has no image processor. Save the model's processor in that folder.")
    return processor
