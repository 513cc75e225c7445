"""Tools and environments for tiny models, and their episodes as one process reads them."""

import json

import torch

from seqshard.rollout import Sample, Turn
from tests.support.batches import Document
from tests.support.chats import byte_tokenizer
from tests.support.models import tiny

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}.{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a{% endif %}"
)
END, BYTES = 2, 259
STOPS = [END, *range(200, 243)]


def call_text(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [(("double", "spell")[number % 2], number) for number in range(40)]
"""Each is one token, so that a model with random weights often calls a tool, and sometimes two."""


def double(number: int) -> int:
    """Doubles.

    Args:
        number: Any.
    """
    return 2 * number


async def spell(number: int) -> str:
    """Spells.

    Args:
        number: Any.
    """
    return "i" * (number % 4)


def calling_tokenizer():
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens([call_text(name, number=number) for name, number in CALLS])
    return tokenizer


def calling_policy(model_type="llama", **overrides):
    model = tiny(model_type, vocab_size=BYTES + len(CALLS), **overrides)
    model.generation_config.eos_token_id = STOPS
    return model


def results_of(turn):
    calls = [CALLS[token - BYTES] for token in turn if token >= BYTES]
    return [str(2 * number) if name == "double" else "i" * (number % 4) for name, number in calls]


def episode(tokenizer, question, tokens, limit):
    """Its document. It checks that the right results follow each turn, and nothing else, if they fit."""
    ids = lambda text: tokenizer.encode(text, add_special_tokens=False)  # noqa: E731
    prompt, labels, turn = ids(f"double.spell.<|start|>u{question}<|end|><|start|>a"), [], []
    while len(labels) < len(tokens):
        labels.append(token := tokens[len(labels)])
        turn.append(token)
        if token in STOPS:
            inserted = ids("".join(f"<|start|>t{one}<|end|>" for one in results_of(turn)) + "<|start|>a")
            goes_on = bool(results_of(turn)) and len(labels) + len(inserted) < limit
            assert tokens[len(labels) :][: len(inserted)] == (inserted if goes_on else [])
            labels, turn = labels + [-100] * len(inserted) * goes_on, []
    return Document(torch.tensor(prompt + tokens), torch.tensor([-100] * len(prompt) + labels))


class PlainEngine:
    """Takes each turn from `write`, and inserts what `next_turn` gives, as the engines' contract has it."""

    def update_weights(self, weights, version):
        pass

    def generate(self, prompts, *, num_samples=1, max_new_tokens, seed, stop_tokens, next_turn=None, **_):
        samples = {(at, number): ([], [], []) for at in range(len(prompts)) for number in range(num_samples)}
        active, stopped = list(samples), dict.fromkeys(samples, False)
        while active:
            turns = []
            for at, number in active:
                tokens, log_probs, mask = samples[at, number]
                room = max_new_tokens - len(tokens)
                new, scores = self.write([*prompts[at], *tokens], room, hash((seed[at], number, len(tokens))))
                tokens += new[:room]
                log_probs += scores[:room]
                mask += [1] * len(new[:room])
                stopped[at, number] = tokens[-1] in stop_tokens
                turns += [Turn(at, number, new)] * stopped[at, number]
            active = []
            for turn, inserted in zip(turns, next_turn(turns) if next_turn and turns else (), strict=False):
                tokens, log_probs, mask = samples[key := (turn.prompt, turn.number)]
                stopped[key] = inserted is None
                if inserted is not None and len(tokens) + len(inserted) < max_new_tokens:
                    tokens += inserted
                    log_probs += [0.0] * len(inserted)
                    mask += [0] * len(inserted)
                    active.append(key)
        made = [Sample(*one[:2], stopped[key], env_mask=one[2]) for key, one in samples.items()]
        return [made[at : at + num_samples] for at in range(0, len(made), num_samples)]


class OtherModel(PlainEngine):
    """Samples from a stock model that is never updated."""

    def __init__(self, model):
        self._model = model

    @torch.no_grad()
    def write(self, context, room, seed):
        generator, tokens, log_probs = torch.Generator().manual_seed(seed % 2**63), [], []
        while len(tokens) < room and not (tokens and tokens[-1] in STOPS):
            scores = self._model(torch.tensor([context + tokens])).logits[0, -1].log_softmax(0)
            tokens.append(int(torch.multinomial(scores.exp(), 1, generator=generator)))
            log_probs.append(float(scores[tokens[-1]]))
        return tokens, log_probs


class Reciter(PlainEngine):
    """Says the turns that the question names, one after another, and then "done"."""

    def __init__(self, tokenizer, scripts):
        self._tokenizer, self._scripts = tokenizer, scripts
        self.contexts = []

    def write(self, context, room, seed):
        self.contexts.append(text := self._tokenizer.decode(context))
        turns = next(turns for name, turns in self._scripts.items() if f"<|start|>u{name}" in text)
        said = [*turns, "done"][min(text.count("<|start|>a") - 1, len(turns))]
        tokens = [*self._tokenizer.encode(said, add_special_tokens=False), END]
        return tokens, [-1.0] * len(tokens)
