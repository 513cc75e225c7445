"""`VLLMEngine` against the loopback server, in one process."""

import itertools
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from seqshard import BatchError, EngineError
from seqshard.rollout import VLLMEngine, vllm_nccl, vllm_weights
from seqshard.rollout.engine import Adapter, PolicyWeights
from tests.support.chats import byte_tokenizer
from tests.support.models import tiny
from tests.support.vllm_server import FakeNccl, Refused, serving

PROMPTS = [[5, 9, 77], [5, 9, 77, 130, 12]]
ROUTE = "/v1/completions"
MODEL = tiny("llama", vocab_size=259).eval()
OTHER = tiny("llama", vocab_size=259).eval().requires_grad_(False)
for weight in OTHER.parameters():
    weight *= -1.1 if weight.ndim > 1 else 1


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a server with these flags."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(serving(MODEL, tmp_path, byte_tokenizer(), **flags))


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A model's, in several chunks."""
    monkeypatch.setattr(vllm_nccl, "load_nccl", FakeNccl)
    monkeypatch.setattr(vllm_weights, "CHUNK_BYTES", 2**15)

    def of(model, adapter=None, **changed):
        state = {name: one.detach() for name, one in model.state_dict().items()} | changed
        return PolicyWeights(lambda: iter(state.items()), adapter, torch.device("cpu"), tmp_path / "out")

    return of


@torch.no_grad()
def stock_log_probs(model, prompt, tokens, temperature=1):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(1)[range(len(tokens)), tokens].tolist()


def assert_samples_from(engine, model, temperature=0.7):
    groups = engine.generate(PROMPTS, max_new_tokens=3, num_samples=2, temperature=temperature, stop_tokens=[])
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for sample in group:
            assert (len(sample.tokens), sample.stopped, sample.env_mask) == (3, False, None)
            assert sample.log_probs == pytest.approx(
                stock_log_probs(model, prompt, sample.tokens, temperature), abs=1e-4
            )


def sample(engine, **options):
    return engine.generate(PROMPTS[:1], **{"max_new_tokens": 3, "stop_tokens": [], **options})[0][0]


def test_log_probs_are_the_stock_models_whatever_the_servers_defaults(start):
    server = start(defaults={"temperature": 0.1, "top_k": 2, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.3})
    server.model.generation_config.eos_token_id = list(range(259))
    assert_samples_from(VLLMEngine(server.url + "/"), MODEL)
    assert len(sample(VLLMEngine(server.url), stop_tokens=None).tokens) == 1


def test_greedy_samples_are_those_of_stock_generate_and_filters_are_passed_on(start):
    engine = VLLMEngine(start().url)
    expected = MODEL.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, do_sample=False)[0, 3:].tolist()
    assert sample(engine, temperature=0).tokens == expected
    for filtered in (sample(engine, top_k=1), sample(engine, top_p=1e-6)):
        assert (filtered.tokens, filtered.log_probs) == (expected, [0, 0, 0])
    assert sample(engine, temperature=0, suppress_tokens=expected[:1]).tokens[0] != expected[0]
    stopped = sample(engine, temperature=0, stop_tokens=expected[1:2])
    assert (stopped.tokens, stopped.stopped) == (expected[:2], True)


def test_a_stop_string_ends_a_sample_and_may_be_a_special_token(start):
    engine, tokenizer = VLLMEngine(start().url), byte_tokenizer()
    for token in (tokenizer.eos_token_id, *tokenizer("a", add_special_tokens=False).input_ids):
        others = [one for one in range(259) if one != token]
        found = sample(
            engine, suppress_tokens=others, stop_strings=[tokenizer.decode([token] * 2)], tokenizer=tokenizer
        )
        assert (found.tokens, found.stopped) == ([token] * 2, True)


def test_each_sample_has_its_own_seed_which_all_bits_of_ours_decide(start):
    server = start()
    engine, prompts, seeds = (
        VLLMEngine(server.url, max_requests=3),
        [PROMPTS[0]] * 3 + PROMPTS[1:],
        [1, 1 + 2**64, -1, 1],
    )
    first = engine.generate(prompts, max_new_tokens=2, num_samples=2, seed=seeds)
    assert len({body["seed"] for body in server.bodies()}) == 8
    assert engine.generate(prompts[1:2], max_new_tokens=2, num_samples=2, seed=seeds[1]) == first[1:2]
    assert engine.generate([], max_new_tokens=2) == []


def test_requests_wait_side_by_side_up_to_the_limit(start):
    server, meeting, seen = start(), threading.Barrier(3, timeout=20), []
    meet = lambda: (meeting.wait(), seen.append(len(server.bodies())), meeting.wait())  # noqa: E731
    server.tamper = lambda route, reply: route == ROUTE and meet() and None or reply  # noqa: RUF021
    VLLMEngine(server.url, max_requests=3).generate(PROMPTS, max_new_tokens=1, num_samples=3)
    assert seen == [3] * 3 + [6] * 3


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(one, marks=pytest.mark.exhaustive) for one in range(2, 20))])
def test_turns_are_joined_masked_and_bounded(start, seed):
    server, draw, said = start(), random.Random(seed), {}
    stops, limit, thread = range(100, 200), draw.randint(6, 12), threading.current_thread()

    def next_turn(turns):
        assert threading.current_thread() is thread
        answers = [draw.choice([None, [], [7], [7, 150, 8], [9] * 5]) for _ in turns]
        for turn, answer in zip(turns, answers, strict=True):
            said.setdefault((turn.prompt, turn.number), []).append((turn.tokens, answer))
        return answers

    engine = VLLMEngine(server.url)
    groups = engine.generate(PROMPTS, max_new_tokens=limit, num_samples=3, stop_tokens=stops, next_turn=next_turn)
    assert len({body["seed"] for body in server.bodies()}) == len(server.bodies()) > 6
    for index, number in itertools.product(range(2), range(3)):
        found, tokens, mask, turns, answer = groups[index][number], [], [], 1, []
        for turn, answer in said.get((index, number), []):
            assert turn[-1] in stops
            fits = answer is not None and len(tokens) + len(turn) + len(answer) < limit
            tokens, mask = (
                tokens + turn + (answer if fits else []),
                mask + [1] * len(turn) + [0] * (fits and len(answer)),
            )
            turns, is_open = turns + fits, fits
        rest = limit - len(tokens) if not tokens or is_open else 0
        assert (found.tokens[: len(tokens)], len(found.tokens)) == (tokens, len(tokens) + rest)
        assert (found.stopped, found.env_mask) == (answer is None, mask + [1] * rest if turns > 1 else None)
        expected = torch.tensor(stock_log_probs(MODEL, PROMPTS[index], found.tokens)) * torch.tensor(mask + [1] * rest)
        assert found.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_raw_log_probs_serve_only_where_they_are_ours(start):
    engine = VLLMEngine(start(logprobs_mode="raw_logprobs").url)
    assert_samples_from(engine, MODEL, temperature=1)
    with pytest.raises(EngineError, match=r"raw_logprobs.*temperature 0\.7.*--logprobs-mode processed_logprobs"):
        sample(engine, temperature=0.7)


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({"logprobs_mode": "processed_logits"}, {}, "gives processed_logits"),
        ({"max_model_len": 5}, {}, "holds 5 tokens.*needs 6.*--max-model-len"),
        ({"defaults": {"max_tokens": 2}}, {}, "cut a sample off at 2 of 3 tokens"),
        ({"dev_mode": False}, {}, "has no /server_info.*VLLM_SERVER_DEV_MODE=1"),
        ({}, {"temperature": 0.001}, "0.01 to 2"),
        ({}, {"suppress_tokens": range(1025)}, "1,025 tokens.*at most 1,024"),
        ({}, {"media": [{"pixel_values": 1}]}, "sends only text"),
        ({}, {"record_routing": True}, "no record of the experts"),
        ({}, {"stop_strings": list("abcde"), "tokenizer": byte_tokenizer()}, "status 400"),
    ],
)
def test_what_a_server_cannot_do_is_refused(start, flags, options, message):
    with pytest.raises(EngineError, match=message):
        sample(VLLMEngine(start(**flags).url), **options)


def test_bad_arguments_are_refused(start):
    for url in ("localhost:8000", "http://me:secret@host", "http://host?key=secret", "http://host:99999", None):
        with pytest.raises(ValueError, match="url must be like") as caught:
            VLLMEngine(url)
        assert "secret" not in str(caught.value)
    url = start().url
    for name, value in {"weights": "disk", "timeout": 0, "max_requests": 0, "max_mismatch": float("nan")}.items():
        with pytest.raises(ValueError, match=name):
            VLLMEngine(url, **{name: value})
    for options in ({"seed": [1, 2]}, {"top_k": 0}, {"next_turn": lambda turns: [], "stop_tokens": range(128)}):
        with pytest.raises(BatchError, match=next(iter(options))):
            sample(VLLMEngine(url), max_new_tokens=30, **options)
    with pytest.raises(BatchError, match="Prompt 1 is empty"):
        VLLMEngine(url).generate([[1], []], max_new_tokens=1)


def changed(**fields):
    return lambda reply: reply | {"choices": [reply["choices"][0] | fields]}


def refuse(reply):
    raise Refused(500, "EngineCore encountered an issue.\nSee the stack trace.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (refuse, r"/v1/completions with status 500 \(EngineCore encountered an issue. See the stack trace\)"),
        (lambda reply: b'{"choices": [', "broke off its reply"),
        (lambda reply: "<html>", "otherwise than vLLM does"),
        (lambda reply: reply | {"choices": []}, "otherwise than vLLM does"),
        (changed(weight_versions=None), "vLLM 0.36 or later"),
        (changed(logprobs={"token_logprobs": [-1, None, -1]}), "otherwise than vLLM does"),
        (changed(logprobs={"token_logprobs": [-1]}), "3 tokens and 1 log-probs"),
        (changed(logprobs={"token_logprobs": [-1, float("nan"), -1]}), "impossible log-prob"),
        (changed(token_ids=[], logprobs={"token_logprobs": []}), "0 tokens"),
        (changed(token_ids=[3, 1, 3]), "went on after a stop token"),
        (changed(prompt_token_ids=[9, 77]), "another prompt"),
        (changed(finish_reason="stop"), "at no stop token"),
        (changed(finish_reason="abort"), "ended a sample by 'abort'"),
    ],
)
def test_error_replies_and_short_ones_are_errors(start, change, message):
    server = start()
    server.tamper = lambda route, reply: change(reply) if route == ROUTE else reply
    with pytest.raises(EngineError, match=message):
        sample(VLLMEngine(server.url), stop_tokens=[1])


@pytest.mark.parametrize("hanging", [ROUTE, "/v1/models"])
def test_a_server_that_hangs_times_out_and_a_dead_one_is_named(start, hanging):
    server, released = start(), threading.Event()
    server.tamper = lambda route, reply: route == hanging and released.wait(20) or reply  # noqa: RUF021
    with pytest.raises(EngineError, match=r"has not answered .* for 0\.2 s"):
        sample(VLLMEngine(server.url, timeout=0.2))
    released.set()
    server.kill()
    with pytest.raises(EngineError, match=f"{server.url} cannot be reached"):
        sample(VLLMEngine(server.url))


def test_closing_ends_the_requests_in_flight(start):
    server = start()
    server.is_paused, engine = True, VLLMEngine(server.url, timeout=30)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sample, engine)
        while not server.bodies() and not waiting.done():
            time.sleep(0.01)
        engine.close()
        assert isinstance(waiting.exception(10), EngineError)


def test_the_api_key_goes_to_the_server_alone(start, monkeypatch):
    server = start(api_key="s3cret")
    engine = VLLMEngine(server.url)
    with pytest.raises(EngineError, match=r"wants an API key. Set VLLM_API_KEY"):
        sample(engine)
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    assert_samples_from(pickle.loads(pickle.dumps(engine)), MODEL)
    assert "s3cret" not in repr(vars(engine))

    def echo(route, reply):
        raise Refused(400, "Bearer s3cret")

    server.tamper = echo
    for key, message in (("s3cret", "Bearer .the API key"), ("s3cret\nx", "cannot hold"), ("s3cret2", "another API")):
        monkeypatch.setenv("VLLM_API_KEY", key)
        with pytest.raises(EngineError, match=message) as caught:
            sample(engine)
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("way", ["nccl", "folder"])
def test_an_update_overtakes_requests_and_leaves_no_stale_cache(start, weights, way):
    server = start(nccl=True)
    first, replica = VLLMEngine(server.url, weights=way), VLLMEngine(server.url)
    replica.expect(first.update_weights(weights(MODEL), 5))
    assert_samples_from(replica, MODEL)
    server.requests.clear()
    choose, labels = server._choose, []

    def pause_once(*arguments):
        server.is_paused, server._choose = True, choose
        return choose(*arguments)

    server._choose = pause_once
    server.tamper = lambda route, reply: labels.extend(reply["choices"][0]["weight_versions"] if route == ROUTE else ())
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sample, replica)
        while not server.is_paused and not waiting.done():
            time.sleep(0.01)
        first.update_weights(weights(OTHER), 0)  # as when a script goes back to an earlier step
        found = waiting.result(20)
    old, new = (stock_log_probs(model, PROMPTS[0], found.tokens) for model in (MODEL, OTHER))
    assert len(labels) == 2
    assert found.log_probs == pytest.approx(old[:1] + new[1:], abs=1e-4)
    assert_samples_from(replica, OTHER)


def test_other_weights_than_were_sent_are_an_error(start, weights):
    server = start()
    engine, second = VLLMEngine(server.url), VLLMEngine(server.url)
    earlier = engine.update_weights(weights(MODEL), 0).label
    engine.update_weights(weights(MODEL), 1)
    mishaps = {
        "missed an update": lambda: setattr(server, "label", earlier),
        "has been restarted": server.restart,
        "updated by another program": lambda: second.update_weights(weights(OTHER), 1),
    }
    for message, happen in mishaps.items():
        happen()
        with pytest.raises(EngineError, match=message):
            sample(engine)
        with pytest.raises(EngineError, match=message):
            engine.update_weights(weights(MODEL), 2)
    assert_samples_from(second, OTHER)


@pytest.mark.parametrize("way", ["nccl", "folder"])
def test_a_failed_update_keeps_the_server_paused_until_the_next_run(start, weights, way):
    server = start(nccl=True)
    with pytest.raises(EngineError, match=r"model\.extra.*Start it with the model that is trained"):
        VLLMEngine(server.url, weights=way).update_weights(weights(OTHER, **{"model.extra": torch.ones(2)}), 0)
    assert server.is_paused
    server._incoming = {}  # as if that run had been killed
    (engine := VLLMEngine(server.url, weights=way)).update_weights(weights(OTHER), 0)
    assert_samples_from(engine, OTHER)


def test_an_error_of_nccl_or_a_worker_that_never_joins_is_no_hang(start, weights, monkeypatch):
    server = start(nccl=True)
    monkeypatch.setattr(FakeNccl, "ncclBroadcast", lambda *arguments: 6)
    with pytest.raises(EngineError, match="ncclBroadcast gave error 6"):
        VLLMEngine(server.url, weights="nccl").update_weights(weights(OTHER), 0)
    released = threading.Event()
    monkeypatch.setattr(FakeNccl, "ncclAllReduce", lambda *arguments: not released.wait(20))
    with pytest.raises(EngineError, match=r"in time|has not answered"):
        VLLMEngine(server.url, weights="nccl", timeout=0.3).update_weights(weights(OTHER), 0)
    released.set()


def test_matrices_travel_in_the_servers_dtype(start, weights):
    server = start(nccl=True, dtype="torch.bfloat16")
    VLLMEngine(server.url, weights="nccl").update_weights(weights(OTHER), 0)
    assert len(server.bodies("/update_weights")) > 1
    for name, one in OTHER.state_dict().items():
        torch.testing.assert_close(server.weights[name], one.bfloat16() if one.ndim > 1 else one, rtol=0, atol=0)


def test_only_its_own_files_are_removed_and_a_killed_runs_too(start, weights, tmp_path):
    server, shared, seen = start(), tmp_path / "shared", []
    server.tamper = lambda route, reply: seen.extend(shared.glob("*/*") if route == "/collective_rpc" else ())
    (users := shared / "update-0123456789ab-1").mkdir(parents=True)
    VLLMEngine(server.url, folder=shared).update_weights(weights(OTHER), 0)
    (written,) = seen
    assert list(shared.iterdir()) == [users]
    (written.with_suffix(".unfinished")).mkdir(parents=True)
    (notes := written.parent / "update-notes").mkdir()
    VLLMEngine(server.url, folder=shared).update_weights(weights(OTHER), 0)
    assert set(shared.rglob("*")) == {users, notes.parent, notes}
    (tmp_path / "file").touch()
    with pytest.raises(EngineError, match=r"cannot be written in .*file"):
        VLLMEngine(server.url, folder=tmp_path / "file").update_weights(weights(MODEL), 0)
    assert not server.is_paused
    assert load_file(server.folder / "model.safetensors")["lm_head.weight"].equal(OTHER.lm_head.weight)


@pytest.mark.parametrize(
    ("flags", "way", "adapter", "message"),
    [
        ({}, "nccl", None, "--weight-transfer-config"),
        ({}, "adapter", None, "the model has none"),
        ({}, "adapter", Adapter(print, obstacle="has use_dora"), "cannot load one that has use_dora"),
        ({}, "auto", Adapter(print, 4), "--enable-lora --max-lora-rank 8,"),
        ({"max_lora_rank": 16}, "auto", Adapter(print, 24), "--max-lora-rank 32"),
        ({"max_lora_rank": 16}, "auto", Adapter(print, 4, True), "--enable-mixed-moe-lora-format"),
        ({"max_lora_rank": 8, "lora_target_modules": ["o_proj"]}, "auto", Adapter(print, 4), "--lora-target-modules"),
    ],
)
def test_a_server_without_the_flags_for_a_way_is_left_as_it_is(start, weights, flags, way, adapter, message):
    server = start(**flags)
    with pytest.raises(EngineError, match=message):
        VLLMEngine(server.url, weights=way).update_weights(weights(MODEL, adapter), 0)
    assert (server.label, server.is_paused) == ("default", False)


def test_an_adapter_does_not_go_onto_an_earlier_runs_weights(start, weights):
    server = start(max_lora_rank=8)
    VLLMEngine(server.url).update_weights(weights(OTHER), 0)
    with pytest.raises(EngineError, match="an earlier run's weights"):
        VLLMEngine(server.url).update_weights(weights(MODEL, Adapter(print, 4)), 0)


def test_nccl_needs_a_gpu():
    with pytest.raises(EngineError, match="Set weights to folder"):
        vllm_nccl.load_nccl(torch.device("cpu"))
