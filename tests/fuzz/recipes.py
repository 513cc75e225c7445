"""Damaged recipes and overrides. One that loads must hold each value that YAML's untyped loader sees in it."""

import json
import re
from pathlib import Path

import yaml
from pydantic import BaseModel

from seqshard.errors import RecipeError
from seqshard.recipe.schema import load_recipe, recipe_keys
from tests.fuzz.harness import READ, refusal
from tests.fuzz.mutations import VALUES, mutate_bytes, mutate_value

# Not the shipped ones, so that a seed keeps its meaning when those change.
RECIPES = [
    """\
sp: 2
pp: 2
layer_ranges: [[0, 3], [3, 8]]
output_dir: runs/a  # a comment
model: {name: models/a, activation_checkpointing: true, tile_tokens: 512, offload_activations: 0.5}
data:
  train: [a.jsonl, "b c.csv"]
  columns: {question: instruction, answer: output}
lora:
  rank: 8
  target_modules:
    - q_proj
    - v_proj
train: {learning_rate: 1.0e-4, schedule: linear, seed: 7}
""",
    """\
version: 1
method: grpo
output_dir: 'runs/b'
model:
  name: models/b
  loss_backend: torch
data: {train: a.jsonl, eval: b.jsonl, max_length: 2048, chat_template: a.jinja}
rl:
  reward_functions: rewards.py:a, rewards.py:b
  reward_weights: [1, -0.5]
  top_p: 0.9
""",
]
WORDS = [
    "off",
    "Dpo",
    "ppo",
    "010",
    "0x10",
    "1_0",
    "1,5",
    "2.0",
    "٣",
    "[a, b]",
    "[a,]",
    "a:b,a:c",
    "a:b",
    "0:3,3:8",
    "~",
]
_TRUE, _FALSE = {"true", "t", "yes", "y", "on", "1"}, {"false", "f", "no", "n", "off", "0"}


class Fuzzer:
    def __init__(self):
        self.keys = recipe_keys()
        self.names = sorted({name for key in self.keys for name in key.split(".")})
        self.settings = list(map(yaml.safe_load, RECIPES))

    def __call__(self, rng, folder):
        number, level = rng.randrange(len(RECIPES)), rng.choice(["bytes", "values", "overrides"])
        content, overrides = RECIPES[number].encode(rng.choice(["utf-8"] * 5 + ["utf-16"])), []
        if level == "bytes":
            content = mutate_bytes(rng, content)
        elif level == "values":
            settings = mutate_value(rng, self.settings[number], self.names, WORDS)
            content = yaml.safe_dump(settings, default_flow_style=rng.choice([None, False])).encode()
        else:
            overrides = [self._override(rng)]
        (path := folder / "recipe.yaml").write_bytes(content)
        try:
            recipe = load_recipe(path, overrides)
        except RecipeError as error:
            return refusal(error, str(path), *(start for one in overrides for start in (one[:1], repr(one)[:1])))
        if overrides:
            key, _, given = overrides[0].partition("=")
            if given == "null":  # the key then has its default
                return READ
            for name in reversed(key.lower().split(".")):
                given = {name: given}
        else:
            given = yaml.load(content.decode(json.detect_encoding(content)), yaml.BaseLoader)
        _check(given, recipe)
        return READ

    def _override(self, rng):
        override = f"{rng.choice(self.keys)}={rng.choice([*VALUES, *WORDS])}"
        # As Python decodes a command line.
        damaged = mutate_bytes(rng, override.encode(errors="replace")).decode(errors="surrogateescape")
        return rng.choice([override, override, damaged])


def _check(given, read):
    complaint = f"{given!r:.150} is read as {read!r:.150}"
    if isinstance(read, BaseModel) and isinstance(given, dict):
        for key, value in given.items():
            if key != "<<":
                _check(value, getattr(read, key.strip().lower()))
    elif read is None or isinstance(read, BaseModel):
        assert given in ("", "~", "null", "Null", "NULL"), complaint
    elif isinstance(read, bool):
        assert given.strip().lower() in (_TRUE if read else _FALSE), complaint
    elif isinstance(read, int | float):
        assert abs(read) < 2**63 or isinstance(read, float), f"{complaint}, which no tensor can hold"
        assert re.fullmatch(r"[-+\d\s._eE]+", given) and float(given.replace("_", "")) == float(read), complaint
    elif isinstance(read, str | Path) and isinstance(given, str) and not given.startswith("["):
        assert given.strip() and "\0" not in given, f"{complaint}, which names nothing"
        assert read in (given, given.strip().lower(), Path(given)), complaint
    else:
        assert _words(given) == _words(read), complaint


def _words(value):
    """What is left of a list or mapping in any of its spellings."""
    if isinstance(value, dict):
        return [word for key, item in value.items() for word in _words(key) + _words(item)]
    if isinstance(value, list | tuple):
        return [word for item in value for word in _words(item)]
    words = []
    for word in re.findall(r"[^\s,:/\[\](){}'\"]+", str(value)):
        try:
            words.append(repr(float(word) + 0.0))  # -0 is 0
        except ValueError:
            words += [word] * (word != ".")
    return words
