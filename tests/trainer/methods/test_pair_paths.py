"""DPO scores each turn of a response after the prompt that generation gives it, and adds the turns up."""

import copy
import json

import pytest
import torch
from PIL import Image

import seqshard
from seqshard.data.document import trees
from seqshard.data.in_memory import Examples
from seqshard.trainer.methods import reference_cache
from seqshard.trainer.methods.shared import collate_pairs
from tests.support.chats import CHATML, byte_tokenizer, turns
from tests.support.methods import END, document, forwards_of, policy, processor_of, steps_of, train_method
from tests.support.models import tiny
from tests.support.recipes import fine_tune, recipe_in
from tests.support.reference import LOSS_TOLERANCE, document_statistics
from tests.support.stages import saved_state
from tests.support.training import LEARNING_RATE, MAX_NORM, assert_same_run, sgd_step
from tests.support.trees import distinct_tokens
from tests.support.vision import picture
from tests.trainer.methods.test_pair_sharing import RARE, SP2, SQUARE, STAGES, counted_run

SIDES = ("chosen", "rejected")
# The pairs of one path a side come to lie beside each other, and beside one of several.
ORDERS = [[0, 1, 2, 3], [1, 3, 2, 0], [3, 0, 1, 2]]


def forgetful(template):
    """Only the last turn keeps its thinking."""
    return template.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")


def response(*answers):
    """A tool answers all but the last."""
    rounds = ([{"role": "assistant", "content": one}, {"role": "tool", "content": "12"}] for one in answers)
    return [message for both in rounds for message in both][:-1]


RECORDS = [
    {"prompt": turns(f"{number}. What is the time now?"), "chosen": response(*chosen), "rejected": response(*rejected)}
    for number, (chosen, rejected) in enumerate(
        [
            (["<think>Ask.</think>now()", "<think>So.</think>Noon"], ["Late"]),
            (["Yes"], ["<think>Hm.</think>No"]),
            (["<think>A</think>a()", "b()", "Done"], ["<think>Ah</think>a()", "<think>B</think>b()", "Over"]),
            (["c()", "Three"], ["No idea"]),
        ]
    )
]


def each_turn_alone(processor, record, side):
    tokenizer, messages = getattr(processor, "tokenizer", processor), record[side]
    return [
        document(processor, {**record, "prompt": record["prompt"] + messages[:at]}, [*tokens, END])
        for at in range(0, len(messages), 2)
        for tokens in [tokenizer.encode(messages[at]["content"], add_special_tokens=False)]
    ]


def dpo_loss(model, reference, processor, records, loss="sigmoid", beta=0.1):
    """The mean loss, and the chosen responses' mean reward."""
    sums, counts = [], []
    for alone in (each_turn_alone(processor, record, side) for record in records for side in SIDES):
        own, fixed = (sum(document_statistics(one, turn)[0].sum() for turn in alone) for one in (model, reference))
        sums.append(own - fixed.detach())
        counts.append(sum(int((turn.labels != -100).sum()) for turn in alone))
    good, bad = (torch.stack(sums) / (torch.tensor(counts) if loss == "ipo" else 1)).view(-1, 2).T
    each = (good - bad - 0.5 / beta) ** 2 if loss == "ipo" else -torch.log(torch.sigmoid(beta * (good - bad)))
    return each.mean(), beta * torch.stack(sums[::2]).mean()


def assert_steps(results, folder, model, processor, records=RECORDS, **settings):
    trained = copy.deepcopy(model)
    logs = [sgd_step(trained, dpo_loss(trained, model, processor, records, **settings)[0]) for _ in ORDERS]
    saved = saved_state(folder, model)
    assert_same_run([(history, saved) for history, *_ in results], model, (logs, trained.state_dict()))


def run(mesh, name, model, shares, *args, **kwargs):
    model = model if shares else seqshard.parallelize(model, mesh, share_prefixes=False)
    return counted_run(mesh, name, model, *args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "name", "shares", "settings"),
    [
        (SP2, None, True, {}),
        (STAGES, None, True, {"loss": "ipo", "beta": 0.4}),
        (SP2, None, False, {}),
        pytest.param(SQUARE, "fsdp2", True, {}, marks=RARE),
        pytest.param(STAGES, None, False, {}, marks=RARE),
    ],
)
def test_the_steps_are_those_of_each_turn_alone(ranks, tmp_path, mesh, name, shares, settings):
    model, tokenizer = policy(), byte_tokenizer(forgetful(CHATML))
    options = {"processing_class": tokenizer, **settings}
    results = ranks(**mesh).run(run, name, model, shares, tmp_path, RECORDS, ORDERS, options=options)
    assert_steps(results, tmp_path, model, tokenizer, **settings)

    _, trained, frozen = (sum(map(sum, one)) if at else one for at, one in enumerate(zip(*results, strict=True)))
    if shares:
        turns_of = [[one for side in SIDES for one in each_turn_alone(tokenizer, record, side)] for record in RECORDS]
        newlines = 2 * len(RECORDS)  # after each response's end
        assert frozen == mesh.get("pp", 1) * (sum(map(distinct_tokens, turns_of)) + newlines)
    assert trained == len(ORDERS) * frozen


@pytest.mark.slow
def test_each_path_sees_the_prompts_image(ranks, tmp_path):
    """In fp64, as the vision encoder's norms move so little that the stock model's fp32 steps are off by 1e-4."""
    model, processor = policy("qwen2_5_vl").double(), processor_of("qwen2_5_vl")
    processor.chat_template = forgetful(processor.chat_template)
    shown = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    records = [
        {**record, "prompt": shown, "images": [Image.fromarray(picture(2, 3, seed))]} if seed < 3 else record
        for seed, record in enumerate(RECORDS)
    ]
    results = ranks(2).run(counted_run, None, model, tmp_path, records, ORDERS, options={"processing_class": processor})
    assert_steps(results, tmp_path, model, processor, records)


@pytest.mark.slow
def test_an_evaluation_and_the_logs_count_pairs_and_not_paths(ranks, tmp_path):
    model, reference, tokenizer = policy(), policy("qwen2"), byte_tokenizer(forgetful(CHATML))
    options = {"train_dataset": RECORDS[:3], "processing_class": tokenizer, "reference_model": reference}
    loss, reward = (one.item() for one in dpo_loss(model, reference, tokenizer, RECORDS[:3]))
    for history, _ in ranks(2, 2).run(train_method, {}, "DPOTrainer", model, tmp_path, options, evaluates=True):
        found = [history[0]["eval_loss"], history[0]["eval_chosen_reward"]]
        found += [steps_of(history)[0][name] for name in ("loss", "chosen_reward")]
        assert found == pytest.approx([loss, reward] * 2, abs=LOSS_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_recipe_takes_the_same_steps(ranks, tmp_path, streams):
    model, tokenizer = policy(max_position_embeddings=512), byte_tokenizer(forgetful(CHATML))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    train = {"optimizer": "sgd", "schedule": "constant", "learning_rate": LEARNING_RATE, "max_grad_norm": MAX_NORM}
    train |= {"max_steps": len(ORDERS), "batch_size": 2, "accumulation_steps": 2, "logging_steps": 1}
    keys = [f"data.train={data}", f"data.streaming={streams}", "data.max_length=256", "dpo.beta=0.1"]
    recipe = recipe_in(tmp_path, "smollm2-135m-dpo", *keys, *(f"train.{key}={value}" for key, value in train.items()))
    assert ranks(2).run(fine_tune, [recipe]) == [None, None]
    history = steps_of(json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"])
    assert_steps([(history,)], tmp_path / "out", model, tokenizer)


def test_the_reference_cache_knows_a_pair_of_several_paths_whatever_its_neighbours():
    examples = Examples(byte_tokenizer(forgetful(CHATML)), "pairs")
    rows, model = list(map(examples.row, RECORDS)), seqshard.parallelize(tiny(), seqshard.init_mesh())
    assert [[len(one.forks) + 1 for one in row] for row in rows] == [[2, 1], [1, 1], [2, 3], [1, 1]]

    def keys(*some):
        return reference_cache._Pairs(collate_pairs(examples.collate, some), model).keys

    assert keys(*rows) == [key for some in forwards_of(rows, 1) for key in keys(*some)]
    (first, second), (third,) = (list(one.paths()) for one in rows[0])
    moved = next(trees([second, third]))
    assert keys([first, moved]) != keys(rows[0])
