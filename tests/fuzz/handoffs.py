"""Damaged handoffs. One that is taken must give the very state that was sealed, and come from this model and prompt."""

import json

import safetensors.torch
import torch
import xxhash

import seqshard
from seqshard.rollout import Handoff, prefill
from seqshard.rollout.decoding import filler_step
from seqshard.rollout.handoff import Rejection
from seqshard.rollout.handoff_checks import Origin
from seqshard.rollout.inputs import read_prompts
from seqshard.rollout.runner import running
from tests.fuzz.harness import MESSAGE_CHARACTERS, READ, REFUSED
from tests.fuzz.mutations import mutate_bytes, mutate_value
from tests.support.models import tiny

TOKENS = [5, 6, 7, 8, 9, 10, 11, 12]
KEYS = ["format", "blocking", "rate", "window", "tensors", "shape", "dtype", "tokens", "data_offsets", "__metadata__"]
VALUES = ["F16", "I32", "U8", "BOOL", "F4", "F6_E2M3", "F8_E8M0", "C64", "U32", "float32", 2.0, 5.0, 2**40, [0, 0]]


class Decoder:
    """A model's handoff, and what `generate` opens one with."""

    def __init__(self, mesh, model_type):
        model = seqshard.parallelize(tiny(model_type).to(mesh.device), mesh)
        (self.handoff,) = prefill(model, [TOKENS], weights_version=1)
        with running(model) as runner:
            self.origin, self.template = Origin(runner, None, 1), filler_step(runner).state()
            (self.prompt,) = read_prompts(runner, [TOKENS], None, 1)
            self.can_rewind = not runner.is_recurrent

    def open(self, handoff, reuse_prefix):
        return self.origin.open(handoff, self.prompt, self.template, reuse_prefix and self.can_rewind)


class Fuzzer:
    def __init__(self, mesh=None):
        mesh = mesh or seqshard.init_mesh()
        self.decoders = [Decoder(mesh, name) for name in ("llama", "gemma2", "qwen3_5_text", "deepseek_v4")]

    def __call__(self, rng, folder):
        decoder = rng.choice(self.decoders)
        data, header = bytes(decoder.handoff), decoder.handoff.header
        end = 8 + int.from_bytes(data[:8], "little")
        table, level = json.loads(data[8:end]), rng.choice(["bytes", "table bytes", "table", "header", "header"])
        table = dict(sorted(table.items()))
        if level == "header":
            header = _rewritten(rng, header)
            table["__metadata__"] = {"seqshard_handoff": json.dumps(header)}
        text = json.dumps(mutate_value(rng, table, KEYS, VALUES) if level == "table" else table).encode()
        text = mutate_bytes(rng, text) if level == "table bytes" else text
        content = mutate_bytes(rng, data) if level == "bytes" else len(text).to_bytes(8, "little") + text + data[end:]
        (path := folder / "handoff.safetensors").write_bytes(content)
        try:
            state, length = decoder.open(Handoff.load(path), reuse_prefix=rng.random() < 0.5)
        except Rejection as rejection:
            assert str(rejection).isprintable(), str(rejection)
            assert len(str(rejection)) <= MESSAGE_CHARACTERS, str(rejection)
            return REFUSED
        _check(decoder, header, state, length)
        return READ


def _rewritten(rng, header):
    """With a right digest, as a faulty writer of the format would give. The many settings get no more than a share."""
    model, settings = header["model"], header["model"].pop("settings")
    model["settings"] = dict([rng.choice(sorted(settings.items(), key=lambda item: item[0]))])
    del header["header_digest"]
    header = mutate_value(rng, header, KEYS, VALUES)
    text = json.dumps(header, sort_keys=True, separators=(",", ":"))
    return header | {"header_digest": xxhash.xxh3_128_hexdigest(text.encode())}


def _check(decoder, header, state, length):
    own = decoder.handoff.header
    assert (header["model"]["name"], header["weights_version"]) == (own["model"]["name"], own["weights_version"])
    assert header["prompt"]["tokens"][:length] == TOKENS[:length]
    tensors = {f"{at}.{name}": one for at, layer in enumerate(state) for name, one in layer.tensors.items()}
    sealed = safetensors.torch.load(bytes(decoder.handoff))
    assert tensors.keys() == sealed.keys()
    for name, tensor in tensors.items():
        assert torch.equal(
            tensor, sealed[name] if length == len(header["prompt"]["tokens"]) - 1 else sealed[name][:, :length]
        ), name
