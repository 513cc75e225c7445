"""Records for DPO, reward models, GRPO and PPO, and those methods in one process on the stock model's full logits."""

import copy

import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForSequenceClassification

import seqshard
from tests.support.batches import Document
from tests.support.chats import byte_tokenizer
from tests.support.launchers import assert_sharded, launched
from tests.support.models import randomise, tiny, tiny_config
from tests.support.objectives import objective_loss, responses_of, target_mask
from tests.support.reference import balance_coefficient, document_statistics, losses, stock_inputs
from tests.support.training import make_trainer, sgd_step
from tests.support.vision import ALL_VISION_TYPES, picture, tiny_processor

# At dp=2 with two batches of two, the second step has one record: three of its four batches are empty.
QUESTIONS = ["a", "why not?", "tell me more", "x y", "so", "how long is it", "when", "and then?", "last one"]
ANSWERS = ["yes", "", "because it is", "no", "hm", "quite long, really", "now", "!", "done", "never"]
END = 2


def processor_of(model_type):
    return tiny_processor(model_type) if model_type in ALL_VISION_TYPES else byte_tokenizer()


def policy(model_type="llama", **overrides):
    """A sixth of its tokens end a response, so that some end at once and some never."""
    model = tiny(model_type, **overrides, **({} if model_type in ALL_VISION_TYPES else {"vocab_size": 259}))
    model.generation_config.eos_token_id = [END, *range(200, 243)]
    return model


def classifier(model_type="llama", **overrides):
    config = tiny_config(model_type, **({} if model_type in ALL_VISION_TYPES else {"vocab_size": 259}), **overrides)
    config.num_labels, config.get_text_config().pad_token_id = 1, END
    return randomise(AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")).train()


def prompts(images=False, chat=True):
    """With `images`, only the first replica's first batch has any."""
    records = []
    for index, question in enumerate(QUESTIONS):
        shown = [Image.fromarray(picture(2, 3 - index, index))] if images and index < 2 else []
        content = [{"type": "image"}, {"type": "text", "text": question}] if shown else question
        prompt = [{"role": "user", "content": content}] if chat else question
        records.append({"prompt": prompt, "number": index, **({"images": shown} if shown else {})})
    return records


def pairs(images=False, chat=True):
    def side(text):
        return [{"role": "assistant", "content": text}] if chat else text

    both = zip(prompts(images, chat), ANSWERS, ANSWERS[1:], strict=False)
    return [{**record, "chosen": side(good), "rejected": side(bad)} for record, good, bad in both]


def document(processor, record, tokens, after=()):
    """The record's prompt as the stock processor gives it, then the trained `tokens`."""
    prompt, tokenizer = record["prompt"], getattr(processor, "tokenizer", processor)
    if isinstance(prompt, str):
        inputs = {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}
    else:
        text = processor.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        images = {"images": record["images"]} if "images" in record else {}
        inputs = dict(
            (processor if images else tokenizer)(text=text, **images, add_special_tokens=False, return_tensors="pt")
        )
    start = inputs.pop("input_ids")[0].tolist()
    media = {name: values for name, values in inputs.items() if "images" in record and name != "attention_mask"}
    if media:
        media["mm_token_type_ids"] = F.pad(media["mm_token_type_ids"], (0, len(tokens) + len(after)))
    labels = [-100] * len(start) + list(tokens) + [-100] * len(after)
    return Document(torch.tensor([*start, *tokens, *after]), torch.tensor(labels), media)


def answered(processor, record, response):
    tokenizer = getattr(processor, "tokenizer", processor)
    text, after = (response, "") if isinstance(response, str) else (response[0]["content"], "\n")
    tokens, after = (tokenizer(part, add_special_tokens=False).input_ids for part in (text, after))
    return document(processor, record, [*tokens, END], after)


def pair_documents(processor, records):
    return [answered(processor, record, record[side]) for record in records for side in ("chosen", "rejected")]


def balance(model, documents):
    return balance_coefficient(model) * losses(model, documents).balance if balance_coefficient(model) else 0


def dpo_loss(model, reference, documents, beta=0.1, loss="sigmoid"):
    """The mean loss, and the implicit rewards."""
    ratios = []
    for one in documents:
        log_probs, _, count = document_statistics(model, one)
        with torch.no_grad():
            old = document_statistics(reference, one)[0]
        ratios.append(((log_probs - old).sum(), count))
    sums, counts = (torch.stack([*map(torch.as_tensor, part)]).view(-1, 2) for part in zip(*ratios, strict=True))
    margins, means = sums[:, 0] - sums[:, 1], sums / counts
    each = {
        "sigmoid": -torch.log(torch.sigmoid(beta * margins)),
        "hinge": (1 - beta * margins).clamp(min=0),
        "ipo": (means[:, 0] - means[:, 1] - 0.5 / beta) ** 2,
    }
    return each[loss].mean(), beta * sums


def scores(model, documents):
    return torch.cat([model(**stock_inputs(model, one)).logits[0] for one in documents])


def reward_loss(model, documents, center_coefficient=0):
    good, bad = scores(model, documents).view(-1, 2).T
    return (-torch.log(torch.sigmoid(good - bad)) + center_coefficient * (good + bad) ** 2).mean()


def without_adapter(model):
    model = copy.deepcopy(model)
    return model.unload() if hasattr(model, "peft_config") else model


def forwards_of(items, per_forward):
    return [items[start : start + per_forward] for start in range(0, len(items), per_forward)]


class Judge:
    """Rewards low token ids, but gives all responses to one prompt the same. Notes what it was shown."""

    def __init__(self):
        self.calls = []

    def __call__(self, prompts, completions, completion_ids, number):
        self.calls.append(list(zip(number, completion_ids, strict=True)))
        return [self.score(*one) for one in self.calls[-1]]

    @staticmethod
    def score(number, tokens):
        return 0.1 if number == 3 else sum(token < 120 for token in tokens) - 0.3 * len(tokens)


def train_method(mesh, environment, kind, model, folder, options, resume=None, evaluates=False, **arguments):
    """Gives the logs, and what a `Judge` among the rewards was shown on this rank."""
    with launched(environment):
        options = {"data_collator": None, **options}
        arguments = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, **arguments}
        trainer = make_trainer(mesh, model, folder, options, getattr(seqshard, kind), **arguments)
        before = [trainer.evaluate(options["train_dataset"])] if evaluates else []
        trainer.train(resume)
        trainer.save_model()
        judges = [one[0] for one in options.get("rewards", ()) if isinstance(one, tuple)]
        reference = getattr(getattr(trainer, "_reference", None), "model", None)
        for frozen in (None, reference, *judges) if environment else ():
            assert_sharded(trainer, frozen)
    return before + trainer.state.log_history, next(
        (one.calls for one in options.get("rewards", ()) if type(one) is Judge), []
    )


def steps_of(history):
    return [entry for entry in history if "loss" in entry]


def sampled(results):
    """For each batch of responses, the (prompt's number, tokens) of all replicas, in the order of the prompts."""
    shown = [one for _, calls in results for call in calls for one in call]
    shown.sort(key=lambda one: one[0])
    return [[one for one in shown if (one[0] < 8) == is_first] for is_first in (True, False)]


def _policy_settings(settings):
    own = {"clip_low", "clip_high", "entropy_coefficient", "ratio", "aggregation"}
    norm = settings["max_new_tokens"] if settings.get("aggregation") == "seq-mean-token-sum-norm" else None
    return {name: settings[name] for name in own & settings.keys()} | {"length_norm": norm}


def _log_probs(model, documents, settings):
    with torch.no_grad():
        return [document_statistics(model, one, settings.get("temperature", 1))[0] for one in documents]


def grpo_steps(model, reference, documents, rewards, settings):
    """Each update's loss and gradient norm, for one batch of responses."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, settings["num_samples"])
    spread = {"group": groups.std(1, keepdim=True) + 1e-4, "batch": groups.std() + 1e-4, "none": 1}
    advantages = ((groups - groups.mean(1, keepdim=True)) / spread[settings.get("scale_rewards", "group")]).flatten()
    tensors = [
        {"advantages": torch.full_like(old, advantage), "old_log_probs": old, "reference_log_probs": fixed}
        for advantage, old, fixed in zip(
            advantages, _log_probs(model, documents, settings), _log_probs(reference, documents, settings), strict=True
        )
    ]
    for _ in range(settings.get("updates", 1)):
        responses = responses_of(model, documents, tensors, settings.get("temperature", 1))
        kl = settings.get("kl_coefficient", 0)
        loss, _ = objective_loss(responses, kl_coefficient=kl, **_policy_settings(settings))
        forwards = forwards_of(documents, 4 * settings["num_samples"])
        yield sgd_step(model, loss + sum(balance(model, some) for some in forwards) / len(forwards))


def values_of(model, one):
    hidden = model(**stock_inputs(model, one), output_hidden_states=True).hidden_states[-1][0]
    return model.value_head(hidden)[:, 0][target_mask(one)]


def gae(rewards, values, gamma, decay):
    advantages, following, carried = [], 0.0, 0.0
    for reward, value in reversed(list(zip(rewards.tolist(), values.tolist(), strict=True))):
        carried = reward + gamma * following - value + gamma * decay * carried
        advantages.insert(0, carried)
        following = value
    return torch.tensor(advantages)


def ppo_steps(model, reference, documents, rewards, settings):
    olds, fixed = _log_probs(model, documents, settings), _log_probs(reference, documents, settings)
    old_values, raw = [values_of(model, one).detach() for one in documents], []
    for one, score, old, base, values in zip(documents, rewards, olds, fixed, old_values, strict=True):
        each = -settings.get("kl_coefficient", 0) * (old - base)[target_mask(one)]
        each[-1] += score
        raw.append(gae(each, values, settings.get("gamma", 1), settings.get("gae_lambda", 0.95)))
    every, old_values = torch.cat(raw), torch.cat(old_values)
    whitened = [(own - every.mean()) / (every.var() + 1e-8).sqrt() for own in raw]
    tensors = [
        {"advantages": torch.zeros_like(old).masked_scatter(target_mask(one), own), "old_log_probs": old}
        for one, own, old in zip(documents, whitened, olds, strict=True)
    ]
    clip, returns = settings.get("value_clip", 0.2) or float("inf"), every + old_values
    for _ in range(settings.get("updates", 1)):
        responses = responses_of(model, documents, tensors, settings.get("temperature", 1))
        values = torch.cat([values_of(model, one) for one in documents])
        near = old_values + (values - old_values).clamp(-clip, clip)
        value_loss = 0.5 * torch.max((values - returns) ** 2, (near - returns) ** 2).mean()
        loss, _ = objective_loss(responses, **_policy_settings(settings))
        forwards = forwards_of(documents, 4 * settings["num_samples"])
        loss = loss + sum(balance(model, some) for some in forwards) / len(forwards)
        yield sgd_step(model, loss + settings.get("value_coefficient", 0.1) * value_loss)
