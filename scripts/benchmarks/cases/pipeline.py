"""One step of several micro-batches under each way to use the ranks, beside torch's own pipeline stage."""

import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback, TrainingArguments

import seqshard
from benchmarks.harness import ranks
from benchmarks.harness.llama import STOCK
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, step_seconds, take_turns

PEER = "torch's PipelineStage"
NORM_LIMIT = 2e-2 if ranks.ON_GPU else 5e-5
# The vocabulary is small, so that the figures owe little to the fused head.
VOCABULARY = 1024
Step = Callable[[], tuple[float, float]]
"""Takes a step, and gives the norm of the full gradient and this rank's seconds."""


class Clock(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = now()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = now(together=False) - self.started


def now(together: bool = True) -> float:
    ranks.synchronize()
    if together:
        ranks.barrier()
    return time.perf_counter()


def gradient_norm(model: Any) -> Tensor:
    return nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).float()


def stock_step(model: nn.Module, rows: list[Tensor]) -> tuple[float, float]:
    model.zero_grad()
    started, targets = now(), sum(len(row) - 1 for row in rows)
    for row in rows:
        model(input_ids=row[None], labels=row[None], num_items_in_batch=targets, use_cache=False).loss.backward()
    return gradient_norm(model).item(), now(together=False) - started


def our_step(model: nn.Module, rows: list[Tensor], mesh: seqshard.Mesh, folder: str) -> Step:
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(rows) // mesh.dp_size,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    samples, clock = [{"input_ids": row.cpu(), "labels": row.cpu()} for row in rows], Clock()
    trainer = seqshard.Trainer(model, args, train_dataset=samples, callbacks=[clock], mesh=mesh)
    trainer.remove_callback(PrinterCallback)

    def step() -> tuple[float, float]:
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"], clock.seconds

    return step


class TorchStage(nn.Module):
    """A stock Llama with the other stages' modules taken out, as torch's tutorial does it."""

    def __init__(self, model: Any, mesh: seqshard.Mesh) -> None:
        super().__init__()
        share, decoder = len(model.model.layers) // mesh.pp_size, model.model
        decoder.layers = decoder.layers[mesh.pp_rank * share :][:share]
        self.decoder, self.head = decoder, model.lm_head
        if mesh.pp_rank:
            decoder.embed_tokens = None
        if mesh.pp_rank < mesh.pp_size - 1:
            decoder.norm, self.head = nn.Identity(), nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
        return self.head(self.decoder(**{name: inputs}, use_cache=False).last_hidden_state)


def torch_step(model: nn.Module, rows: list[Tensor], mesh: seqshard.Mesh) -> Step:
    """Its micro-batches must have one shape, so they are padded on the right, where causal attention needs no mask."""
    module, count = TorchStage(model, mesh), sum(len(row) - 1 for row in rows)
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    targets = nn.utils.rnn.pad_sequence([F.pad(row[1:], (0, 1), value=-100) for row in rows], True, -100)

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits[0].float(), target[0], reduction="sum") / count

    stage = PipelineStage(module, mesh.pp_rank, mesh.pp_size, mesh.device)
    schedule = Schedule1F1B(stage, len(rows), loss, scale_grads=False)

    def step() -> tuple[float, float]:
        module.zero_grad()
        started = now()
        schedule.step(*([] if mesh.pp_rank else [ids]), target=targets, return_outputs=False)
        dist.all_reduce(square := gradient_norm(module).square())
        return square.sqrt().item(), now(together=False) - started

    return step


def compare(report: Report, lengths: list[int], settings: SimpleNamespace, folder: str) -> Rows:
    size, hidden = ranks.SIZE, settings.hidden
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_attention_heads": hidden // 64}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, num_hidden_layers=4 * size, **sizes)
    stock = AutoModelForCausalLM.from_config(config).to(ranks.DEVICE, ranks.DTYPE)
    rows = [torch.randint(VOCABULARY, (length,)).to(ranks.DEVICE) for length in lengths]
    stages = seqshard.init_mesh(pp=size)
    meshes = {f"pp={size}": stages, f"sp={size}": seqshard.init_mesh(sp=size), f"dp={size}": seqshard.init_mesh()}
    steps: dict[str, Step] = {STOCK: partial(stock_step, stock, rows)}
    steps[PEER] = torch_step(copy.deepcopy(stock), rows, stages)
    steps |= {name: our_step(copy.deepcopy(stock), rows, mesh, folder) for name, mesh in meshes.items()}

    norms = {name: step()[0] for name, step in steps.items()}
    if not all(ranks.gather(all(abs(norm / norms[STOCK] - 1) <= NORM_LIMIT for norm in norms.values()))):
        report.fail(f"The gradients' norms disagree: {norms}")
    turns = take_turns(steps, settings.rounds, clock=lambda step: step()[1])
    times = {name: step_seconds(own, sharded=name != STOCK) for name, own in turns.items()}
    return {
        name: {
            "stock's time / this": Spread.of(times[STOCK] / own),
            "PipelineStage's time / this": Spread.of(times[PEER] / own),
            **milliseconds(own),
        }
        for name, own in times.items()
    }


def run(settings: SimpleNamespace, report: Report) -> None:
    count, longest = settings.micro_batches, settings.tokens
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    mixed = torch.linspace(max(longest // 4, 2), longest, count)[order].long().tolist()
    for title, lengths in (("Equal lengths", [longest] * count), ("Mixed lengths", mixed)):
        with tempfile.TemporaryDirectory() as folder:
            report.table(title, compare(report, lengths, settings, folder))
