"""A rank copies to its device only the pixels that it encodes, by whichever route a batch comes."""

import copy
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from PIL.Image import fromarray
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import BatchFeature

import seqshard
from seqshard.pixels import DeferredPixels, source_of
from tests.support.launchers import launched, launcher
from tests.support.methods import Judge, classifier, policy, processor_of
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss, reference_step
from tests.support.samples import Image, Video, sample
from tests.support.simulated_cuda import counts
from tests.support.steps import assert_same_step
from tests.support.training import OwnLoss, assert_same_run, make_trainer, one_process, packed
from tests.support.vision import picture

pytestmark = pytest.mark.slow

FRAME_BYTES = 7 * 4 * 96 * 4
"""Of seven tokens in fp32. No weight or table here is a multiple of half of that."""


def eight_frames(seed=0):
    return sample("qwen2_5_vl", "a", Video(12, 7, 1), Image(1, 7), Image(7, 1), "bcd", seed=seed)


@contextmanager
def frames_copied():
    """Afterwards the list holds how many frames each copy of pixels brought to the device."""
    frames = []
    with mock.patch.object(counts, "copied_to_device") as copied:
        yield frames
    frames += [size / FRAME_BYTES for (size,), _ in copied.call_args_list if 2 * size % FRAME_BYTES == 0]


def parallelized(model, mesh):
    return seqshard.parallelize(model, mesh, loss_backend="torch")


def in_ddp(model, mesh):
    return DistributedDataParallel(model.to(mesh.device), device_ids=[mesh.device])


def in_fsdp(model, mesh, dtype=torch.float32):
    everyone = init_device_mesh("cuda", (mesh.world_size,))
    return fully_shard(model, mesh=everyone, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))


def loop_step(mesh, model, wrap, document):
    wrapped, batch = wrap(parallelized(model, mesh), mesh), BatchFeature(packed([document]))
    with frames_copied() as frames:
        loss = wrapped(**seqshard.to_device(batch, mesh)).loss
        loss.backward()
    assert type(batch["pixel_values"]) is torch.Tensor
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    whole = {name: one.full_tensor() if wrap is in_fsdp else one for name, one in gradients.items()}
    return loss.item(), whole, frames


@pytest.mark.parametrize("wrap", [in_ddp, in_fsdp])
def test_a_plain_loop_copies_a_ranks_share_once(cuda_ranks, wrap):
    model, document = tiny("qwen2_5_vl"), eight_frames()
    for result in cuda_ranks(sp=2).run(loop_step, model, wrap, document):
        assert_same_step(result, reference_step(model, [document]))
        assert result[2] == [4]


def losses_in_bf16(mesh, model, batch):
    in_fsdp(parallelized(model, mesh), mesh, torch.bfloat16)
    batch["second_per_grid_ts"] = batch["second_per_grid_ts"].tolist()
    with frames_copied() as frames:
        return model(**seqshard.to_device(batch, mesh)).loss.item(), model(**batch).loss.item(), frames


def test_the_cast_of_fsdp2s_root_leaves_the_pixels_on_the_host(cuda_ranks):
    for loss, with_all, frames in cuda_ranks(sp=2).run(losses_in_bf16, tiny("qwen2_5_vl"), packed([eight_frames()])):
        assert loss == with_all
        assert (frames[0], sum(frames[1:])) == (4 / 2, 8), "the share at half the bytes, then all of a plain batch"


def accelerate_loop(mesh, model, documents):
    with launched({}):
        loader = seqshard.replica_loader(DataLoader(documents, collate_fn=packed, num_workers=1, pin_memory=True), mesh)
        model, loader = Accelerator().prepare(parallelized(model, mesh), loader)
        with torch.inference_mode(), frames_copied() as frames:
            return [model(**batch).loss.item() for batch in loader], frames


def test_replica_loader_leaves_the_pixels_on_the_host(cuda_ranks):
    model, documents = tiny("qwen2_5_vl"), [eight_frames(0), eight_frames(1)]
    for losses, frames in cuda_ranks(sp=2).run(accelerate_loop, model, documents):
        assert losses == pytest.approx([mean_loss(model, [one]).item() for one in documents], abs=LOSS_TOLERANCE)
        assert frames == [4, 4]


def train_and_evaluate(mesh, environment, model, folder, documents, kind=None):
    with launched(environment):
        options = {"train_dataset": documents, "data_collator": packed}
        settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
        trainer = make_trainer(mesh, parallelized(model, mesh), folder, options, kind, **settings)
        batch = next(iter(trainer.get_train_dataloader()))
        assert batch["input_ids"].is_pinned() and not source_of(batch["pixel_values"]).is_pinned()
        with frames_copied() as frames:
            trainer.train()
            trainer.evaluate(documents[:1])
        trainer.save_model()
    return [entry for entry in trainer.state.log_history if "loss" in entry], frames


def assert_one_exact_step(results, model, folder, documents):
    saved = type(model).from_pretrained(folder).state_dict()
    assert_same_run([(history, saved) for history, _ in results], model, one_process(model, [range(2)], 2, documents))


def model_and_documents():
    """In fp64, because the encoder's weights move so little that fp32 would round their change by about the limit."""
    return tiny("qwen2_5_vl").double(), [eight_frames(0), eight_frames(1)]


@pytest.mark.parametrize(("name", "kind"), [("ddp", OwnLoss), ("fsdp2", None)])
def test_trainer_copies_a_ranks_share_in_training_and_evaluation(cuda_ranks, tmp_path, name, kind):
    model, documents = model_and_documents()
    results = cuda_ranks(sp=2).run(train_and_evaluate, launcher(name), model, tmp_path, documents, kind)
    assert_one_exact_step(results, model, tmp_path, documents)
    assert [frames for _, frames in results] == [[4, 4, 4]] * 2


def kinds_of_pixels_in_the_forward(mesh, environment, model, folder, documents):
    """DeepSpeed does not run on the simulated device, so here the host stands for the device."""
    kinds = []
    model.register_forward_pre_hook(lambda _, __, inputs: kinds.append(type(inputs["pixel_values"])), with_kwargs=True)
    with launched(environment), mock.patch("seqshard.trainer.dataloader.splits_pixels", return_value=True):
        make_trainer(mesh, model, folder, {"train_dataset": documents, "data_collator": packed}).train()
    return kinds


@pytest.mark.extras
def test_deepspeed_does_not_read_the_pixels(ranks, tmp_path):
    arguments = launcher("zero3"), tiny("qwen2_5_vl"), tmp_path, [eight_frames(seed) for seed in range(4)]
    assert ranks(sp=2).run(kinds_of_pixels_in_the_forward, *arguments) == [[DeferredPixels] * 4] * 2


def test_a_later_stage_copies_no_pixels(cuda_ranks, tmp_path):
    model, documents = model_and_documents()
    results = cuda_ranks(pp=2).run(train_and_evaluate, {}, model, tmp_path, documents)
    assert_one_exact_step(results, model, tmp_path, documents)
    assert [frames for _, frames in results] == [[8, 8, 8], []]


class Darkening(seqshard.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["pixel_values"].mul_(torch.full((96,), 0.5, device=self.args.device))
        return super().compute_loss(model, inputs, *args, **kwargs)


def test_a_loss_that_changes_the_pixels_in_place_finds_them_on_the_device(cuda_ranks, tmp_path):
    model, documents = model_and_documents()
    results = cuda_ranks(sp=2).run(train_and_evaluate, {}, model, tmp_path, documents, Darkening)
    for document in documents:
        document.media["pixel_values"] *= 0.5
    assert_one_exact_step(results, model, tmp_path, documents)


def train_by_method(mesh, kind, model, folder, options):
    images = [fromarray(picture(7, 1, seed)) for seed in range(2)]
    record = {"prompt": [{"role": "user", "content": [{"type": "image"}] * 2}], "images": images, "number": 0}
    if "rewards" not in options:
        record |= {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    options |= {"train_dataset": [record], "data_collator": None, "processing_class": processor_of("qwen3_5")}
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    with launched({}):
        trainer = make_trainer(mesh, parallelized(model, mesh), folder, options, getattr(seqshard, kind), **settings)
        with frames_copied() as frames:
            trainer.train()
    return frames


SAMPLING = {"rewards": [Judge()], "num_samples": 2, "max_new_tokens": 2, "kl_coefficient": 0.1}


@pytest.mark.parametrize(
    ("kind", "options", "frames"),
    [
        ("DPOTrainer", {}, [1, 1]),
        ("RewardTrainer", {}, [1]),
        # The first is the prefill.
        ("GRPOTrainer", SAMPLING, [1, 1, 1]),
        ("PPOTrainer", SAMPLING, [1, 1, 1, 1]),
    ],
)
def test_each_forward_of_a_method_copies_one_of_a_prompts_two_images(cuda_ranks, tmp_path, kind, options, frames):
    model = classifier("qwen3_5") if kind == "RewardTrainer" else policy("qwen3_vl")
    assert cuda_ranks(sp=2).run(train_by_method, kind, model, tmp_path, options) == [frames] * 2


def test_a_lone_rank_copies_a_groups_images_once(cuda_ranks, tmp_path):
    assert cuda_ranks().run(train_by_method, "GRPOTrainer", policy("qwen3_vl"), tmp_path, SAMPLING) == [[2, 2, 2]]


def train_on_copies(mesh, model, folder):
    with launched({}):
        options = {"train_dataset": [eight_frames()] * 3, "data_collator": packed}
        trainer = make_trainer(
            mesh, parallelized(model, mesh), folder, options, per_device_train_batch_size=3, max_steps=1
        )
        with frames_copied() as frames:
            trainer.train()
    return sum(frames)


def test_a_lone_rank_copies_the_images_of_a_shared_prefix_once(cuda_ranks, tmp_path):
    assert cuda_ranks().run(train_on_copies, tiny("qwen2_5_vl"), tmp_path) == [8]


def pixel_gradient(mesh, model, wrap, batch, on_host):
    wrapped = wrap(parallelized(model, mesh), mesh)
    pixels = batch["pixel_values"].requires_grad_(on_host)
    with frames_copied() as frames:
        moved = seqshard.to_device(batch, mesh)
        pixels = pixels if on_host else moved["pixel_values"].requires_grad_()
        wrapped(**moved).loss.backward()
    gradient = pixels.grad.to(mesh.device)
    dist.all_reduce(gradient)
    return {"pixels": gradient / mesh.world_size}, sum(frames)


@pytest.mark.parametrize(("wrap", "on_host"), [(in_ddp, True), (in_fsdp, True), (in_fsdp, False)])
def test_pixels_get_their_gradient(cuda_ranks, wrap, on_host):
    model, document = tiny("qwen2_5_vl"), sample("qwen2_5_vl", Image(7, 1), Image(1, 7), "abc")
    results = cuda_ranks(sp=2).run(pixel_gradient, model, wrap, packed([document]), on_host)
    pixels = document.media["pixel_values"].requires_grad_()
    mean_loss(model, [document]).backward()
    for gradient, frames in results:
        assert_same_gradients(gradient, {"pixels": pixels.grad})
        assert frames == (1 if on_host else 2)


def use_as_a_tensor(mesh, model, batch):
    plain = {name: values.to(mesh.device) for name, values in batch.items()}
    uses = [
        lambda pixels: torch.cat([pixels, 1 - pixels])[1:],
        lambda pixels: pixels.cpu().add_(1).sum() + pixels.cpu(),
        lambda pixels: pixels.to("cpu").add_(1).sum() + pixels.to("cpu"),
        lambda pixels: pixels.to(torch.bfloat16).to(torch.float32),
        lambda pixels: pixels.to(torch.int8),
        lambda pixels: pixels.to(copy=True).zero_() + pixels,
        lambda pixels: pickle.loads(pickle.dumps(pixels.to("cpu"))),
        copy.deepcopy,
    ]
    for use in uses:
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                pixels = seqshard.to_device(batch, mesh)["pixel_values"]
            torch.testing.assert_close(use(pixels) + 0, use(plain["pixel_values"]), rtol=0, atol=0)

    moved = seqshard.to_device(batch, mesh)
    pixels, expected = moved["pixel_values"], plain["pixel_values"]
    with frames_copied() as frames, mock.patch("seqshard.pixels.say_once") as say:
        assert (pixels.device, pixels.shape, len(pixels)) == (mesh.device, expected.shape, len(expected))
        say.assert_not_called()
        assert model.to(mesh.device)(**moved).loss == model(**plain).loss, "a stock teacher takes the same batch"
    assert frames == [2, 6] and "copies all of them" in say.call_args.args[0]


def test_to_other_code_the_pixels_are_a_tensor_on_the_device(cuda_ranks):
    batch = {name: values for name, values in packed([eight_frames()]).items() if name != "position_ids"}
    cuda_ranks(sp=2).run(use_as_a_tensor, tiny("qwen2_5_vl"), batch)
