"""A small real tokenizer, and chat files."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """A token for each byte. It adds a BOS by itself, and pads with its end-of-turn token."""
    alphabet = ["<s>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(alphabet[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def turns(*contents):
    """Messages in which the user and the assistant take turns. In a list of parts, a string is a text part."""

    def parts(content):
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]

    return [
        {"role": ("user", "assistant")[index % 2], "content": parts(content) if isinstance(content, list) else content}
        for index, content in enumerate(contents)
    ]


def chat(*texts):
    """One line of a chat file."""
    return json.dumps({"messages": turns(*texts)}, ensure_ascii=False)
