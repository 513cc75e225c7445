"""PEFT's ways to train a head that is tied to the embeddings: as in the stock model, and through the fused head."""

from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.launchers import launched, launcher
from tests.support.models import VOCABULARY, randomise, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, gradients_of, mean_loss, reference_step
from tests.support.sharding import ddp_steps, fsdp_steps
from tests.support.stages import staged_trainer
from tests.support.steps import assert_close, assert_same_step, raised_by
from tests.support.training import sgd_step

pytestmark = pytest.mark.extras
DOCUMENTS = make_documents([13, 8, 5, 11])
BATCH = collate(DOCUMENTS)[0]
TOKENS = DOCUMENTS[0].ids.unique()[:5].tolist()
SETTINGS = {
    "tied copies": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied copies, by the head's name": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "tied LoRA": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "trainable tokens": {"trainable_token_indices": TOKENS},
    "trainable tokens, tied": {"trainable_token_indices": TOKENS, "ensure_weight_tying": True},
    "other tokens in the head": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}},
}
MAIN_KINDS = ["tied copies", "trainable tokens"]
SPREAD = ["fsdp2", "zero3", "pp"]


def base(model_type="llama"):
    return tiny(model_type, tie_word_embeddings=True)


def adapted(kind, model_type="llama"):
    model = with_lora(base(model_type), **{"target_modules": ["q_proj"], **SETTINGS[kind]})
    return randomise(randomise(model, only="modules_to_save"), only="trainable_tokens_delta")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_type", "steps"),
    [
        *((kind, "llama", ddp_steps) for kind in SETTINGS),
        *((kind, "phi", ddp_steps) for kind in MAIN_KINDS),
        *((kind, "llama", fsdp_steps) for kind in MAIN_KINDS),
    ],
)
def test_loss_and_gradients_are_the_stock_models(ranks, kind, model_type, steps):
    stock = adapted(kind, model_type)
    (loss := mean_loss(stock, DOCUMENTS)).backward()
    assert_same_step(ranks(sp=2).run(last_step, kind, model_type, steps)[0], (loss.item(), gradients_of(stock)))


def last_step(mesh, kind, model_type, steps):
    """Each rank makes its own model, because tied LoRA cannot be copied."""
    return steps(mesh, adapted(kind, model_type), [[BATCH]] * 2)[-1]


class TallestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (VOCABULARY,):
                self.rows = max(self.rows, tensor.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_no_tensor_has_logits_for_all_tokens(kind):
    mesh = seqshard.init_mesh()
    model = seqshard.parallelize(adapted(kind).to(mesh.device), mesh, loss_backend="torch")
    with TallestLogits() as tallest:
        model(**to_device(collate(make_documents([50] * 90, masked=0))[0], mesh.device)).loss.backward()
    assert 0 < tallest.rows <= 4096 < 49 * 90


def losses_as_the_adapter_changes(mesh, model):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    with model.disable_adapter():
        disabled = model(**batch).loss.item()
    return disabled, model(**batch).loss.item(), model.merge_and_unload()(**batch).loss.item()


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_the_adapter_can_be_disabled_and_merged(ranks, kind):
    without, with_it = (reference_step(one, DOCUMENTS)[0] for one in (base(), adapted(kind)))
    losses = ranks(sp=2).run(losses_as_the_adapter_changes, adapted(kind))[0]
    assert losses == pytest.approx((without, with_it, with_it), abs=LOSS_TOLERANCE)


def train_and_save(mesh, kind, folder, way):
    model = adapted(kind)
    with launched({} if way == "pp" else launcher(way)):
        trainer = staged_trainer(mesh, model, folder, DOCUMENTS, gradient_accumulation_steps=1)
        trainer.train()
        trainer.save_model()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "way"), [*product(MAIN_KINDS, ["ddp", *SPREAD]), ("tied LoRA", "ddp")])
def test_a_trainer_saves_an_adapter_with_the_logits_of_one_process(ranks, tmp_path, kind, way):
    from peft import PeftModel

    model, ids = adapted(kind), DOCUMENTS[0].ids[None]
    (ranks(pp=2) if way == "pp" else ranks(sp=2)).run(train_and_save, kind, tmp_path, way)
    expected = adapted(kind)
    for documents in (DOCUMENTS[:2], DOCUMENTS[2:]):
        sgd_step(expected, mean_loss(expected, documents))
    assert not torch.allclose(expected(ids).logits, model(ids).logits, atol=1e-3)
    assert_close(PeftModel.from_pretrained(base(), tmp_path)(ids).logits, expected(ids).logits)


def refusal_of_tied_lora(mesh, folder, way):
    return raised_by(train_and_save, mesh, "tied LoRA", folder, way)


@pytest.mark.slow
@pytest.mark.parametrize("way", SPREAD)
def test_tied_lora_is_refused_where_its_matrices_cannot_share_storage(ranks, tmp_path, way):
    for error in (ranks(pp=2) if way == "pp" else ranks(sp=2)).run(refusal_of_tied_lora, tmp_path, way):
        assert error.startswith("UnsupportedModelError") and "ensure_weight_tying" in error
