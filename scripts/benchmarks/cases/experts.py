"""A step of a model that is nearly all experts: under FSDP2 alone, with `ep`, and with transformers' own `ep_size`."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.utils import logging

import seqshard
from benchmarks.cases.pipeline import NORM_LIMIT, gradient_norm, now
from benchmarks.harness import network, ranks
from benchmarks.harness.agreement import OURS, Unavailable, attempt
from benchmarks.harness.contender import LIMITS
from benchmarks.harness.counters import MIB, Mark, SentBytes, stages_of
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, step_seconds, take_turns

ALONE = f"{OURS}, FSDP2 alone"


class Contender(NamedTuple):
    model: nn.Module
    step: Callable[[Mark], tuple[float, float]]
    """Gives the loss and the gradient's norm. It calls its argument before forward, and again after backward."""


class Marks(TrainerCallback):
    mark: Mark

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.mark()

    on_pre_optimizer_step = on_step_begin


def save_model(settings: SimpleNamespace, folder: str) -> None:
    sizes = {"num_hidden_layers": settings.layers, "hidden_size": settings.hidden, "vocab_size": settings.vocabulary}
    sizes |= {"num_attention_heads": settings.heads, "num_key_value_heads": settings.kv_heads}
    sizes |= {"head_dim": settings.head_size, "moe_intermediate_size": settings.mlp}
    sizes |= {"num_experts": settings.experts, "num_experts_per_tok": settings.top_k}
    torch.manual_seed(0)
    with ranks.DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", norm_topk_prob=True, **sizes))
    # With the stock ones, attention's mean outweighs a token's own state, and all tokens choose the same few experts.
    nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)


def load(folder: str, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).train()


def own_loss(model: nn.Module, rows: Tensor) -> Tensor:
    """The rows are equally long, so the mean over the ranks is the batch's."""
    own = rows[ranks.RANK, None].to(ranks.DEVICE)
    return model(input_ids=own, labels=own, use_cache=False).loss


def mean(value: Tensor) -> float:
    return sum(ranks.gather(value.item())) / ranks.SIZE


def stock_outcome(report: Report, folder: str, rows: Tensor) -> tuple[float, float]:
    """Of one process, which takes the rows one by one."""
    model, loss = load(folder).to(ranks.DEVICE, ranks.DTYPE), 0.0
    for row in rows[:, None].to(ranks.DEVICE):
        (share := model(input_ids=row, labels=row, use_cache=False).loss / len(rows)).backward()
        loss += share.item()
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    rest = model.num_parameters() - experts
    report.note(f"The experts have {experts:,} weights, which is {experts / rest:.1f} times the rest.")
    return loss, gradient_norm(model).item()


def ours(folder: str, rows: Tensor, ep: int) -> Contender:
    args = TrainingArguments(
        f"{folder}/out",
        fsdp=True,
        fsdp_config={"version": 2, "reshard_after_forward": True},
        bf16=ranks.ON_GPU,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    samples, marks = [{"input_ids": row, "labels": row} for row in rows], Marks()
    mesh = seqshard.init_mesh(ep=ep)
    trainer = seqshard.Trainer(load(folder), args, train_dataset=samples, callbacks=[marks], mesh=mesh)
    trainer.remove_callback(PrinterCallback)

    def step(mark: Mark) -> tuple[float, float]:
        marks.mark = mark
        loss = trainer.train().training_loss
        return loss, trainer.state.log_history[0]["grad_norm"]

    return Contender(trainer.model, step)


def transformers_own(folder: str, rows: Tensor, ep: int) -> Contender:
    if not hasattr(DistributedConfig, "ep_implementation"):
        raise Unavailable("This version of transformers has no all-to-all dispatch.")
    sizes = {"fsdp_size": ranks.SIZE, "ep_size": ep}
    config = DistributedConfig(**sizes, ep_implementation="all_to_all", fsdp_mixed_precision=ranks.ON_GPU)
    model = load(folder, distributed_config=config)

    def step(mark: Mark) -> tuple[float, float]:
        mark()
        (loss := own_loss(model, rows)).backward()
        # No two ranks hold the same part of a weight.
        norm = nn.utils.get_total_norm([local(weight.grad) for weight in model.parameters()])
        dist.all_reduce(square := norm.square())
        mark()
        model.zero_grad()
        return mean(loss), square.sqrt().item()

    return Contender(model, step)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def growth(contender: Contender, read: Callable[[], float]) -> float:
    readings: list[float] = []
    contender.step(lambda: readings.append(read()))
    ((before, after),) = pairwise(readings)
    return after - before


def on_the_wire() -> int:
    ranks.barrier()
    count = network.sent_bytes()
    ranks.barrier()
    return count


def sizes_of(report: Report, contender: Contender) -> dict[str, float]:
    """In bytes, of the mean rank for what is sent, and else of the largest."""
    with SentBytes() as counter:
        own = growth(contender, lambda: counter.bytes)
    sizes = {"in collectives": sum(ranks.gather(own)) / ranks.SIZE}
    if report.job.loopback != "shared":
        sizes["on the wire"] = ranks.gather(growth(contender, on_the_wire))[0] / ranks.SIZE
    before, step, _ = stages_of(contender.step)
    weights = sum(local(weight).nbytes for weight in contender.model.parameters())
    return sizes | {"peak": max(ranks.gather(weights + step.peak - before.end))}


def admitted(report: Report, makers: dict[str, Callable[[], Contender]], expected: Any) -> dict[str, Contender]:
    """Their first steps are compared with the stock model's, and warm them up."""
    contenders = {}
    for name, make in makers.items():
        if (tried := attempt(report, name, lambda make=make: ((one := make()), one.step(lambda: None)))) is not None:
            contenders[name], outcome = tried
            loss, norm = (abs(own / stock - 1) for own, stock in zip(outcome, expected, strict=True))
            errors = f"its loss by {loss:.1e} and its gradient's norm by {norm:.1e}"
            if all(ranks.gather(loss <= LIMITS.loss and norm <= NORM_LIMIT)):
                report.progress(f"{name} differs from the stock model in {errors}")
            else:
                report.fail(f"{name} disagrees with the reference: {errors}.")
    return contenders


def compare(report: Report, contenders: dict[str, Contender], rounds: int) -> Rows:
    sizes = {name: sizes_of(report, contender) for name, contender in contenders.items()}
    turns = take_turns({name: partial(growth, one, now) for name, one in contenders.items()}, rounds, lambda run: run())
    times = {name: step_seconds(own, sharded=True) for name, own in turns.items()}
    return {
        name: {kind: size / sizes[ALONE][kind] for kind, size in sizes[name].items()}
        | {"time": Spread.of(times[name] / times[ALONE]), **milliseconds(times[name])}
        | {f"MiB {kind}": size / MIB for kind, size in sizes[name].items()}
        for name in contenders
    }


def run(settings: SimpleNamespace, report: Report) -> None:
    logging.disable_progress_bar()
    rows = torch.randint(settings.vocabulary, (ranks.SIZE, settings.tokens), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as own_folder:
        folder, expected = ranks.gather(own_folder)[0], None
        if ranks.RANK == 0:
            save_model(settings, folder)
            expected = stock_outcome(report, folder, rows)
            ranks.release_memory()
        makers = {ALONE: partial(ours, folder, rows, 1)}
        for ep in (size for size in (ranks.SIZE, ranks.SIZE // 2) if size > 1 and ranks.SIZE % size == 0):
            makers[f"{OURS}, ep={ep}"] = partial(ours, folder, rows, ep)
            if "transformers" in settings.against:
                makers[f"transformers, ep={ep}"] = partial(transformers_own, folder, rows, ep)
        contenders = admitted(report, makers, ranks.gather(expected)[0])
        if ALONE not in contenders:
            report.fail("Without FSDP2 alone, there is nothing to compare with.")
            return
        table = compare(report, contenders, settings.rounds)
    report.comparison("Over FSDP2 alone", table)
    report.note(
        "A step is forward, backward and the gradient's norm. Bytes are a rank's. `in collectives` counts them as "
        "NCCL's rings would send them. `on the wire` is what gloo sent, whose reduce-scatter is an all-reduce. `peak` "
        "has the rank's weights, and no optimizer state."
    )
    if report.job.ranks > report.job.gpus > 0:
        report.note("The ranks share a GPU and talk through the host, so the times say nothing of a real node.")
    for kind in ("in collectives", "on the wire")[: 1 + (report.job.loopback != "shared")]:
        figure = table.get(f"{OURS}, ep={ranks.SIZE}", {}).get(kind)
        report.target(f"bytes {kind} at ep={ranks.SIZE} over FSDP2's alone", figure, "at most", 0.5)
