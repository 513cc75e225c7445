"""Short runs of `seqshard.Trainer` with plain SGD."""

import copy

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import TrainingArguments

import seqshard
from tests.support.batches import Document, collate, make_documents
from tests.support.launchers import scale_down
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss

# Eleven samples do not fill a step evenly at any mesh here. One has one token, and one no target.
DOCUMENTS = [*make_documents([9, 14, 1, 6, 21, 3, 11, 8, 5, 12]), *make_documents([4], masked=1)]
SAMPLES = [{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in DOCUMENTS]
LEARNING_RATE, MAX_NORM = 0.5, 1.5


class Collator:
    def __init__(self, form):
        self.form = form

    def __call__(self, samples):
        documents = [Document(torch.tensor(one["input_ids"]), torch.tensor(one["labels"])) for one in samples]
        return collate(documents, self.form)[0]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class OwnLoss(seqshard.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        log_probs = model(**inputs, output_log_probs=True).log_probs
        return -log_probs.sum() * self.mesh.dp_size / max(num_items_in_batch, 1)


class NormalisedSGD(torch.optim.Optimizer):
    """Divides by the norm of all gradients together, or of each. Like many, it keeps that setting out of `defaults`."""

    def __init__(self, params, lr, each=False):
        super().__init__(params, {"lr": lr})
        self.is_per_weight = each

    @torch.no_grad()
    def step(self, closure=None):
        weights = [(weight, group["lr"]) for group in self.param_groups for weight in group["params"]]
        total = torch.nn.utils.get_total_norm([weight.grad for weight, _ in weights])
        for weight, rate in weights:
            weight -= rate * weight.grad / (weight.grad.norm() if self.is_per_weight else total)


def make_trainer(mesh, model, folder, trainer=None, kind=None, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    defaults = {
        "use_cpu": mesh.device.type == "cpu",
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    options = {"train_dataset": SAMPLES, "data_collator": Collator("packed"), "mesh": mesh, **(trainer or {})}
    args = TrainingArguments(str(folder), **{**defaults, **arguments})
    args._n_gpu = min(args.n_gpu, 1)  # a test in one process uses one GPU, however many it sees
    made = (kind or seqshard.Trainer)(model, args, **options)
    scale_down(made)
    return made


def train(mesh, model, folder, trainer=None, resume=None, **arguments):
    trainer = make_trainer(mesh, model, folder, trainer, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    assert trainer.get_total_train_batch_size(trainer.args) == 4 * mesh.dp_size
    return [entry for entry in trainer.state.log_history if "loss" in entry], trainer.model.cpu().state_dict()


def collected(trainer):
    """The full state dict on rank 0, and an empty one on the others."""
    state = {}
    trainer.sharding.collect(lambda weights: state.update(weights.state()))
    return state


def sgd_step(model, loss, rate=LEARNING_RATE):
    """One process's step, with the settings of `make_trainer`. Gives the loss and the gradient norm."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm.item()


def one_process(model, orders, step_size, documents=DOCUMENTS):
    """Plain SGD on the reference loss. Gives each step's loss and gradient norm, and the last weights."""
    model, logs = copy.deepcopy(model), []
    for order in orders:
        for start in range(0, len(order), step_size):
            loss = mean_loss(model, [documents[index] for index in order[start : start + step_size]])
            logs.append(sgd_step(model, loss))
    return logs, model.state_dict()


IN_ORDER = [range(len(SAMPLES))] * 2
SHUFFLED = [torch.randperm(11, generator=torch.Generator().manual_seed(42 + epoch)).tolist() for epoch in range(2)]


def packed(documents):
    return collate(documents)[0]


def assert_same_run(results, model, expected):
    logs, weights = expected
    start = model.state_dict()
    for history, trained in results:
        assert [entry["loss"] for entry in history] == pytest.approx([loss for loss, _ in logs], abs=LOSS_TOLERANCE)
        assert [entry["grad_norm"] for entry in history] == pytest.approx([norm for _, norm in logs], rel=5e-5)
        # The change, because the weights themselves would hide an error in it.
        assert_same_gradients(
            *({name: (end[name] - start[name]).double() for name in start} for end in (trained, weights))
        )
