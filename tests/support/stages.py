"""Runs whose layers are split over ranks, and one process's steps to compare them with."""

import copy

import torch

import seqshard
from tests.support.batches import collate
from tests.support.models import auto_class
from tests.support.reference import balance_coefficient, losses
from tests.support.training import DOCUMENTS, LEARNING_RATE, assert_same_run, make_trainer, sgd_step


class Picker:
    """Collates documents, which may have images, by their numbers."""

    def __init__(self, documents, form):
        self.documents, self.form = documents, form

    def __call__(self, numbers):
        return collate([self.documents[number] for number in numbers], self.form)[0]


def staged_trainer(mesh, model, folder, documents=DOCUMENTS, form="packed", ranges=None, trainer=None, **arguments):
    if ranges is not None:
        seqshard.parallelize(model, mesh, layer_ranges=ranges)
    options = {"train_dataset": range(len(documents)), "data_collator": Picker(documents, form), **(trainer or {})}
    defaults = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    return make_trainer(mesh, model, folder, options, **{**defaults, **arguments})


def train_in_stages(mesh, model, folder, **options):
    """Gives the steps' logs, and the weights that this rank holds."""
    trainer = staged_trainer(mesh, model, folder, **options)
    trainer.train()
    trainer.save_model()
    return [entry for entry in trainer.state.log_history if "loss" in entry], model.cpu().state_dict()


def steps_in_one_process(model, forward_size, forwards=2, documents=DOCUMENTS, rate=LEARNING_RATE):
    model, logs = copy.deepcopy(model), []
    batches = [documents[start : start + forward_size] for start in range(0, len(documents), forward_size)]
    for start in range(0, len(batches), forwards):
        parts = (losses(model, batch) for batch in batches[start : start + forwards])
        summed, targets, balances, _ = zip(*parts, strict=True)
        balance = balance_coefficient(model) * sum(balances) / len(balances)
        logs.append(sgd_step(model, sum(summed) / max(sum(targets), 1) + balance, rate))
    return logs, model.state_dict()


def saved_state(folder, model, auto=None):
    """As stock transformers and PEFT load it."""
    if hasattr(model, "peft_config"):
        from peft import PeftModel

        return PeftModel.from_pretrained(copy.deepcopy(model).unload(), folder).state_dict()
    loaded, report = (auto or auto_class(model.config.model_type)).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded.state_dict()


def assert_trains_as_one_process(ranks, model, folder, documents=DOCUMENTS, forwards=2, **options):
    """The logs, the saved model, and what each rank holds. Gives the ranks' results."""
    rate = LEARNING_RATE
    if model.config.model_type == "deepseek_v4":
        # After three large steps in fp32, the reference differs from itself by 6e-5 if two documents swap places.
        rate = LEARNING_RATE / 50
        model.double().set_experts_implementation("eager")
    options |= {"documents": documents, "gradient_accumulation_steps": forwards, "learning_rate": rate}
    results = ranks.run(train_in_stages, model, folder, **options)
    saved, trained = saved_state(folder, model), {name: one for _, held in results for name, one in held.items()}
    expected = steps_in_one_process(model, 2 * ranks.dp, forwards, documents, rate)
    assert_same_run([(history, trained) for history, _ in results], model, expected)
    for _, held in results:
        assert held.keys() < saved.keys() == trained.keys()
        assert [name for name in held if not torch.equal(held[name].to(saved[name].dtype), saved[name])] == []
    return results
