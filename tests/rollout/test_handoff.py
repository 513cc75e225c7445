"""State that goes from a prefill to a decoder as bytes."""

import copy
import json
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import xxhash
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from seqshard.rollout import Counters, Handoff, HandoffWarning, prefill
from tests.rollout.common import (
    arguments_of,
    assert_same_samples,
    assert_stock_log_probs,
    continued,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    stock_greedy,
    tokens_of,
)
from tests.support.batches import Document, make_documents
from tests.support.models import tiny, with_lora
from tests.support.samples import Image, sample

STORED = Path(__file__).parent / "stored"


def _prefill(mesh, model, documents, **options):
    return prefill(parallel(mesh, model), **arguments_of(documents), **{"weights_version": "step-1", **options})


def _decode(mesh, model, documents, handoffs, **options):
    """The samples, the counters, the warnings, and the tokens that each forward on this rank embedded."""
    options = {"weights_version": "step-1", "temperature": 0, "suppress_tokens": placeholders(model), **options}
    embedded = []
    parallel(mesh, model).get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2].shape[1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples, counters = roll_out(model, documents, handoffs=handoffs, **options)
    return samples, counters, [str(one.message) for one in caught if one.category is HandoffWarning], embedded


def _assert_greedy(model, documents, samples):
    assert tokens_of(samples) == [[stock_greedy(model, document)] for document in documents]
    assert_stock_log_probs(model, documents, samples)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3", "qwen3_5", "deepseek_v4"])
def test_another_group_decodes_from_the_state_without_computing_the_prompts(ranks, model_type):
    model, documents = tiny(model_type), mixed_prompts(model_type)
    handoffs, *others = ranks(sp=3).run(_prefill, model, documents)
    assert others == [handoffs] * 2
    results = ranks(sp=2).run(_decode, model, documents, handoffs)
    for _, counters, warned, embedded in results:
        assert (counters.prefilled_tokens, counters.rejections, warned) == (0, {}, [])
        assert counters.reused_tokens == sum(len(document) - 1 for document in documents[:5])
        assert max(embedded) <= 3
    _assert_greedy(model, documents, results[0][0])


def _save(mesh, model, documents, folder):
    for number, handoff in enumerate(_prefill(mesh, model, documents)):
        handoff.save(folder / f"{number}.safetensors")


def _serve(mesh, model, documents, folder):
    """Each request twice, from threads that share the model and the handoffs, then all in one batch."""
    model = parallel(mesh, model)
    handoffs = [Handoff.load(folder / f"{number}.safetensors") for number in range(len(documents))]
    options = {"weights_version": "step-1", "num_samples": 2, "max_new_tokens": 4}

    def answer(number):
        return roll_out(model, [documents[number]], handoffs=[handoffs[number]], **options)

    def answer_later(number):
        """While another request is in the head, where the model is least like itself."""
        is_in_head.wait(0 if number == 0 else 10)
        return answer(number)

    is_in_head = threading.Event()
    model.lm_head.register_forward_pre_hook(lambda *_: is_in_head.set() or time.sleep(0.01))
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(answer_later, [*range(len(documents))] * 2))
    assert model.training
    return answers, roll_out(model, documents, handoffs=handoffs, **options)


@pytest.mark.slow
def test_one_process_prefills_and_another_serves_concurrent_requests(ranks, tmp_path):
    model, documents = tiny("qwen3_5"), make_documents([70, 2, 1, 9])
    ranks(sp=2).run(_save, model, documents, tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
    answers, (batched, batch_counters) = ranks().run(_serve, model, documents, tmp_path)[0]

    assert_stock_log_probs(model, documents, batched)
    assert_same_samples([samples[0] for samples, _ in answers], batched * 2)
    assert [(counters.reused_tokens, counters.prefilled_tokens) for _, counters in answers] == [
        (len(document) - 1, 0) for document in documents * 2
    ]
    assert batch_counters == Counters(reused_tokens=78, decode_steps=4)


def _retry(mesh, model, documents):
    (first,) = _prefill(mesh, model, documents)
    (again,) = prefill(model, [first.header["prompt"]["tokens"]], weights_version="step-1")
    return first, again


def test_a_retry_from_the_handoffs_own_prompt_gives_the_same_bytes(ranks):
    documents = make_documents([9])
    first, again = ranks(sp=2).run(_retry, tiny("qwen3_5_text"), documents)[0]
    assert first.header["prompt"]["tokens"] == documents[0].ids.tolist()
    assert bytes(first) == bytes(again)


def test_it_is_a_safetensors_file_with_each_states_own_axes_and_dtype(ranks, tmp_path):
    hybrid, one_token = ranks(sp=2).run(_prefill, tiny("qwen3_5_text").bfloat16(), make_documents([9, 1]))[0]
    hybrid.save(tmp_path / "state")
    with safetensors.safe_open(tmp_path / "state", "pt") as file:
        header = json.loads(file.metadata()["seqshard_handoff"])
        assert file.get_tensor("2.recurrent").dtype == torch.float32
    assert header == hybrid.header
    assert [layer["kind"] for layer in header["layers"]] == ["gated_delta_net", "attention", "gated_delta_net"]
    assert header["layers"][0]["tensors"] | header["layers"][1]["tensors"] == {
        "convolution": {"axes": ["token", "channel"], "shape": [3, 96], "dtype": "bfloat16"},
        "recurrent": {"axes": ["head", "key_dim", "value_dim"], "shape": [4, 16, 8], "dtype": "float32"},
        "keys": {"axes": ["head", "token", "key_dim"], "shape": [2, 8, 24], "dtype": "bfloat16"},
        "values": {"axes": ["head", "token", "value_dim"], "shape": [2, 8, 24], "dtype": "bfloat16"},
    }
    assert one_token.header["layers"] == [] and safetensors.torch.load(bytes(one_token)) == {}

    (sliding,) = ranks(sp=2).run(_prefill, tiny("gemma2"), make_documents([9]))[0]
    windows = [(layer["window"], layer["tensors"]["keys"]["shape"][1]) for layer in sliding.header["layers"]]
    assert windows == [(5, 4), (None, 8)]


def _rewritten(handoff, change):
    """As another program would write it, by the format in docs/rollouts.md."""
    header, tensors = handoff.header, safetensors.torch.load(bytes(handoff))
    change(header, tensors)
    header["state_digest"] = xxhash.xxh3_128_hexdigest(
        b"".join(tensors[key].numpy().tobytes() for key in sorted(tensors))
    )
    del header["header_digest"]
    text = json.dumps(header, sort_keys=True, separators=(",", ":"))
    header["header_digest"] = xxhash.xxh3_128_hexdigest(text.encode())
    return Handoff(safetensors.torch.save(tensors, {"seqshard_handoff": json.dumps(header)}))


def test_the_decoder_computes_with_the_tensors_that_it_is_handed(ranks):
    model, documents = tiny("qwen3_5_text"), make_documents([9])
    (handoff,) = ranks().run(_prefill, model, documents)[0]

    def first_log_prob(name, factor):
        changed = _rewritten(handoff, lambda _, tensors: tensors[name].mul_(factor))
        samples, counters, _, _ = ranks().run(_decode, model, documents, [changed], max_new_tokens=1)[0]
        assert not counters.rejections
        return samples[0][0].log_probs[0]

    right = first_log_prob("1.keys", 1)
    for name in ("0.convolution", "0.recurrent", "1.keys", "1.values"):
        assert abs(first_log_prob(name, -1) - right) > 1e-3, name


def _swap_axes(header, tensors):
    header["layers"][0]["tensors"]["keys"]["axes"] = ["token", "head", "key_dim"]
    tensors["0.keys"] = tensors["0.keys"].transpose(0, 1).contiguous()


def _flip_last_bit(handoff):
    return Handoff(bytes(handoff)[:-1] + bytes([bytes(handoff)[-1] ^ 1]))


def _edit(change):
    return {"spoil": lambda handoff: _rewritten(handoff, change)}


# The prompt has three tokens, so its keys have as many tokens as heads.
REJECTIONS = {
    "name": ("model", "is from 'other'", {"options": {"model_name": "other"}}),
    "type": ("model", "model_type='granite'", {"model": lambda: tiny("granite")}),
    "setting": ("model", "rms_norm_eps=0.1", {"model": lambda: tiny(rms_norm_eps=0.1)}),
    "adapter": ("model", "adapters=['default'], not []", {"model": lambda: with_lora(tiny())}),
    "quantised": ("model", "quantization={'bits': 4}", {"model": lambda: tiny(quantization_config={"bits": 4})}),
    "weights": ("weights", "weights '0', not 'step-1'", {"options": {"weights_version": 0}}),
    "prompt": ("prompt", "another prompt", {"documents": make_documents([3], seed=1)}),
    "dtype": ("layers", "'bfloat16'", {"model": lambda: tiny().bfloat16()}),
    "axes": ("layers", "['token', 'head', 'key_dim']", _edit(_swap_axes)),
    "kind": (
        "layers",
        "'gated_delta_net'",
        _edit(lambda header, _: header["layers"][1].update(kind="gated_delta_net")),
    ),
    "layer count": ("layers", "has 1 layers, not 2", _edit(lambda header, _: header["layers"].pop())),
    "format": ("format", "has format 2", _edit(lambda header, _: header.update(format=2))),
    "control character": ("damaged", "`\\n`", {"spoil": lambda one: Handoff(bytes(one).replace(b'"F32"', b'"\\n" '))}),
    "no field": ("damaged", "malformed", _edit(lambda header, _: header.pop("prompt"))),
    "no tensor": ("damaged", "cannot be read", _edit(lambda _, tensors: tensors.pop("1.values"))),
    "reshaped": ("damaged", "not those", _edit(lambda _, all_: all_.update({"0.keys": all_["0.keys"].view(4, 8)}))),
    "a bit": ("damaged", "not those", {"spoil": _flip_last_bit}),
    "header": ("damaged", "header's digest", {"spoil": lambda one: Handoff(bytes(one).replace(b"silu", b"gelu"))}),
    "cut short": ("damaged", "cannot be read", {"spoil": lambda handoff: Handoff(bytes(handoff)[:-9])}),
    "empty": ("damaged", "no readable", {"spoil": lambda _: Handoff(b"")}),
    "other file": (
        "damaged",
        "no readable",
        {"spoil": lambda _: Handoff(safetensors.torch.save({"a": torch.ones(1)}))},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REJECTIONS)
def test_a_handoff_that_does_not_fit_is_counted_and_its_prompt_recomputed(ranks, case):
    reason, message, fault = REJECTIONS[case]
    model, documents = tiny(), make_documents([3, 6])
    _, good = ranks().run(_prefill, model, documents)[0]
    source = (fault.get("model", tiny)(), fault.get("documents", documents[:1]))
    (bad,) = ranks().run(_prefill, *source, **fault.get("options", {}))[0]

    samples, counters, warned, _ = ranks().run(_decode, model, documents, [fault.get("spoil", copy.copy)(bad), good])[0]
    assert (counters.rejections, counters.prefilled_tokens, counters.reused_tokens) == ({reason: 1}, 2, 5)
    assert len(warned) == 1 and "handoff of prompt 0" in warned[0] and message in warned[0]
    assert_stock_log_probs(model, documents, samples)


def test_a_window_that_is_written_as_a_fraction_is_rejected(ranks):
    model, documents = tiny("gemma2"), make_documents([9])
    (handoff,) = ranks().run(_prefill, model, documents)[0]
    handoff = _rewritten(handoff, lambda header, _: header["layers"][0].update(window=5.0))
    assert ranks().run(_decode, model, documents, [handoff], max_new_tokens=1)[0][1].rejections == {"layers": 1}


def _decode_without_adapter(mesh, model, documents):
    handoffs = _prefill(mesh, model, documents)
    with model.disable_adapter():
        return _decode(mesh, model, documents, handoffs)[1].rejections


def test_the_state_of_a_policy_does_not_serve_its_reference(ranks):
    assert ranks().run(_decode_without_adapter, with_lora(tiny()), make_documents([5])) == [{"model": 1}]


def _own_copy(mesh, model, documents, by_rank):
    return _decode(mesh, model, documents, [by_rank[mesh.sp_rank]])


def test_a_copy_that_is_damaged_on_one_rank_is_rejected_on_all(ranks):
    model, documents = tiny(), make_documents([9])
    (handoff,) = ranks().run(_prefill, model, documents)[0]
    for samples, counters, warned, _ in ranks(sp=2).run(
        _own_copy, model, documents, [handoff, _flip_last_bit(handoff)]
    ):
        assert (counters.rejections, counters.prefilled_tokens, len(warned)) == ({"damaged": 1}, 8, 1)
        _assert_greedy(model, documents, samples)


@pytest.mark.slow
def test_a_handoff_belongs_to_its_images_and_keeps_their_position_offset(ranks):
    model = tiny("qwen3_vl")
    document, other = (sample("qwen3_vl", "a", Image(3, 4), "b", seed=seed) for seed in (0, 1))
    (handoff,) = ranks().run(_prefill, model, [document])[0]
    assert handoff.header["prompt"]["position_offset"] == 4 - 12

    documents = [other, continued(document, [7, 8, 9])]
    samples, counters, warned, _ = ranks().run(_decode, model, documents, [handoff] * 2, reuse_prefix=True)[0]
    assert (counters.rejections, counters.reused_tokens) == ({"prompt": 1}, len(document) - 1)
    assert "other images" in warned[0]
    _assert_greedy(model, documents, samples)


def _loaded(mesh, function, auto_class, folder, *args):
    model = auto_class.from_pretrained(folder)
    return hasattr(model.model, "visual"), function(mesh, model, *args)


@pytest.mark.slow
def test_qwen3_5_hands_text_to_the_same_checkpoint_loaded_without_its_vision_encoder(ranks, tmp_path):
    model, documents = tiny("qwen3_5"), make_documents([12, 1, 2])
    model.save_pretrained(tmp_path)
    has_vision_encoder, handoffs = ranks(sp=2).run(_loaded, _prefill, AutoModelForImageTextToText, tmp_path, documents)[
        0
    ]
    keeps_tower, decoded = ranks().run(_loaded, _decode, AutoModelForCausalLM, tmp_path, documents, handoffs)[0]
    samples, counters, warned, _ = decoded
    assert has_vision_encoder and not keeps_tower
    assert (warned, counters.reused_tokens, counters.prefilled_tokens) == ([], 12, 0)
    assert_stock_log_probs(model, documents, samples)


@pytest.mark.parametrize(
    ("model_type", "shared", "added", "reused"),
    [
        ("llama", 12, 300, 11),
        ("llama", 12, 600, 0),
        ("llama", 7, 5, 7),
        ("llama", 7, 0, 6),
        ("llama", 0, 5, 0),
        ("gemma2", 12, 300, 11),
        ("gemma2", 12, 2, 11),
        ("gemma2", 7, 5, 0),
        pytest.param("deepseek_v4", 12, 300, 11, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", 7, 5, 0, marks=pytest.mark.slow),
    ],
)
def test_attention_models_reuse_the_part_of_a_prefix_that_they_still_hold(ranks, model_type, shared, added, reused):
    model, (first, rest) = tiny(model_type), make_documents([12, added])
    ids = torch.cat([first.ids[:shared], rest.ids])
    documents = [Document(ids, ids)]
    handoffs = ranks(sp=2).run(_prefill, model, [first])[0]
    samples, counters, _, _ = ranks(sp=2).run(_decode, model, documents, handoffs, reuse_prefix=True)[0]
    assert (counters.reused_tokens, counters.prefilled_tokens) == (reused, len(ids) - 1 - reused)
    assert counters.rejections == ({} if reused else {"prompt": 1})
    assert_stock_log_probs(model, documents, samples)


def test_a_stored_handoff_of_each_format_still_opens(ranks):
    model, documents = tiny("qwen3_5_text"), make_documents([6])
    handoffs = [Handoff.load(STORED / "format-1.safetensors")]
    samples, counters, warned, _ = ranks().run(_decode, model, documents, handoffs)[0]
    assert (warned, counters.reused_tokens) == ([], 5)
    _assert_greedy(model, documents, samples)
