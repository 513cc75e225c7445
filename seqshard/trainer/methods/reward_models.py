"""A sequence classifier with one label, as the judge of responses."""

from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.encoding import Encoder
from seqshard.data.formats import Text
from seqshard.data.json_text import decoded_items
from seqshard.data.packing import collate_rows
from seqshard.errors import BatchError, RewardError, first_line
from seqshard.parallel.roll_call import RollCall, together
from seqshard.patches.apply import transformers_model
from seqshard.patches.batch import count_batch
from seqshard.patches.inspection import is_classifier
from seqshard.patches.routing import ROUTER_FLAG
from seqshard.patches.state import patch_of
from seqshard.trainer.base import Trainer
from seqshard.trainer.loader import empty_batch
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.methods.sampling import Response


class RewardModel:
    """Reads each prompt and response through its own tokenizer and chat template, sharded as the policy is."""

    name = "model"

    def __init__(self, judge: tuple[nn.Module, Any], trainer: Trainer) -> None:
        model, tokenizer = judge
        check_one_score(model)
        self._model, self._device = FrozenModel(model, trainer), trainer.mesh.device
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._encoder = Encoder(self._tokenizer)

    def __call__(self, forwards: list[list[Response]]) -> Tensor:
        with together(RewardError):
            batches = [collate_rows([[*map(self._document, some)]]) if some else empty_batch() for some in forwards]
        self._check(batches)
        scores = []
        for batch in batches:
            inputs = {name: values.to(self._device) for name, values in classifier_inputs(batch).items()}
            scores.append(self._model(inputs).logits[:, 0].to("cpu", torch.float64))
        with together(RewardError):
            if not torch.cat(scores).isfinite().all():
                raise RewardError("A reward model gave a score that is not finite. Check its weights and their dtype.")
        return torch.cat(scores)

    def _check(self, batches: list[dict[str, Tensor]]) -> None:
        """On all ranks at once. A classifier's forward would raise only within one SP group."""
        inner = transformers_model(self._model.model)
        patch = patch_of(inner)
        try:
            with RollCall(patch.mesh, all_replicas=True) as roll:
                for batch in batches:
                    count_batch(patch.family.backbone(inner), classifier_inputs(batch), roll)
        except BatchError as error:
            raise RewardError(f"A reward model cannot read a prompt with its response. {error}") from None

    def _document(self, response: Response) -> Document:
        """The tokens that the model would have been trained on, had this been one side of a pair."""
        fields, tokenizer = response.prompt.fields, self._tokenizer
        if response.prompt.media:
            raise RewardError("A prompt has an image or video, but a reward model reads text only. Use a function.")
        if isinstance(prompt := fields["prompt"], str):
            return self._encoder.finish([self._encoder.draft(Text(prompt, response.text))])[0]
        messages = [{**one, "content": _text(one.get("content"))} for one in (*prompt, *response.completion())]
        try:
            tools = decoded_items(fields["tools"], "tools") if fields.get("tools") else None
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise RewardError(
                f"The reward model's tokenizer cannot write {response} as a chat ({first_line(error)}). Save it with "
                "the chat template that it was trained with."
            ) from None
        ids = np.array(tokenizer(text, add_special_tokens=False)["input_ids"], dtype=np.int32)
        return Document(ids, np.zeros(len(ids), dtype=bool))


def _text(content: Any) -> Any:
    """A vision-language model's messages hold lists of parts."""
    return "".join(part["text"] for part in content) if isinstance(content, list) else content


def check_one_score(model: nn.Module) -> None:
    inner = transformers_model(model)
    if not is_classifier(inner) or inner.config.num_labels != 1:
        raise ValueError(
            f"This {type(inner).__name__} does not give one score for a sequence, as a reward model must. Load it with "
            "AutoModelForSequenceClassification and num_labels=1."
        )


def classifier_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in batch.items() if name not in ("labels", ROUTER_FLAG)}
