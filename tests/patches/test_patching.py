"""The patch belongs to one instance, and survives what trainers do to models."""

import copy
import importlib
import inspect
import pickle
import sys
import warnings
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.patches import families
from seqshard.patches.activations.recompute import disable_checkpointing, enable_checkpointing
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.parallelize import options_of, refresh_patches
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import randomise, tiny, tiny_config, with_lora
from tests.support.reference import LOSS_TOLERANCE, gradients_of, mean_loss, reference_step
from tests.support.steps import assert_close, assert_matches_reference, averaged_gradients, both_backends, checkpointed

DOCUMENTS = make_documents([13, 1, 9])


@pytest.mark.exhaustive
@both_backends
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
@pytest.mark.slow
def test_activation_checkpointing_is_exact(ranks, model_type, reentrant, backend):
    prepare = partial(checkpointed, reentrant=reentrant)
    assert_matches_reference(ranks(2, 2), tiny(model_type), DOCUMENTS, [], prepare=prepare, backend=backend)


@pytest.mark.parametrize("reentrant", [True, False])
def test_ranks_without_a_head_keep_step_under_checkpointing(ranks, reentrant):
    model = tiny(num_attention_heads=2, num_key_value_heads=1)
    assert_matches_reference(ranks(sp=4), model, DOCUMENTS, prepare=partial(checkpointed, reentrant=reentrant))


def wipe(model):
    for parameter in model.parameters():
        parameter.detach().zero_()


def deep_copy(model):
    clone = copy.deepcopy(model)
    wipe(model)
    return clone


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [deep_copy, pickled])
def test_a_copy_is_parallel_and_uses_its_own_weights(ranks, duplicate):
    assert_matches_reference(ranks(sp=2), tiny(), DOCUMENTS, prepare=duplicate)


def copy_under_autocast(mesh, model):
    batch = to_device(collate(DOCUMENTS)[0], mesh.device)
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=mesh.device.type == "cpu", mixed_precision="bf16")
    model = accelerator.prepare_model(seqshard.parallelize(model, mesh), evaluation_mode=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert "labels" in inspect.signature(model.forward).parameters
    assert model(**batch).loss == deep_copy(model)(**batch).loss
    assert seqshard.unparallelize(model)(**batch).logits is not None


def test_a_copy_of_a_model_that_accelerate_prepared_uses_its_own_weights(ranks):
    ranks(sp=2).run(copy_under_autocast, tiny())


def patch_and_unpatch(mesh, folder):
    config = tiny_config("llama")
    model, sibling = (randomise(AutoModelForCausalLM.from_config(config)).to(mesh.device) for _ in range(2))
    sibling.config = model.config
    batch = to_device(collate(DOCUMENTS, "left_padded")[0], mesh.device)

    def looks():
        return list(model.state_dict()), model.config.to_dict(), inspect.signature(model.forward)

    before, attributes, logits = looks(), [set(vars(part)) for part in model.modules()], model(**batch).logits
    assert seqshard.parallelize(seqshard.parallelize(model, mesh), mesh) is model
    assert model(**batch).logits is None
    assert looks() == before
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(sibling(**batch).logits, logits)
    model.save_pretrained(folder)

    assert seqshard.unparallelize(model) is model
    assert [set(vars(part)) for part in model.modules()] == attributes
    assert model.model.layers[0].self_attn.config is model.config
    assert torch.equal(model(**batch).logits, logits)
    return model.cpu()


def test_only_the_instance_changes_and_it_saves_and_unpatches_as_stock(ranks, tmp_path):
    model = ranks(sp=2).run(patch_and_unpatch, tmp_path)[0]
    assert "seqshard" not in (tmp_path / "config.json").read_text()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def patch_on_meta(mesh):
    with torch.device("meta"):
        model = seqshard.parallelize(AutoModelForCausalLM.from_config(tiny_config("llama")), mesh)
    return {parameter.device.type for parameter in model.parameters()}


def test_no_weight_is_read(ranks):
    assert ranks(sp=2).run(patch_on_meta) == [{"meta"}] * 2


def interleave(mesh, models):
    batch = to_device(collate(DOCUMENTS)[0], mesh.device)
    meshes = (mesh, seqshard.init_mesh(sp=2))
    models = [
        checkpointed(seqshard.parallelize(m.to(mesh.device), on), True) for m, on in zip(models, meshes, strict=True)
    ]
    sum(model(**batch).loss for model in models).backward()
    return [averaged_gradients(model) for model in models]


def test_models_with_different_heads_and_meshes_share_a_process(ranks):
    models = [tiny(), tiny("qwen3", num_attention_heads=3, num_key_value_heads=3)]
    for model, gradients in zip(models, ranks(sp=4).run(interleave, models)[0], strict=True):
        assert_close(gradients, reference_step(model, DOCUMENTS)[1])


def generate_on_one_rank(mesh, model, use_cache):
    batch = to_device(collate(DOCUMENTS, "left_padded")[0], mesh.device)
    del batch["labels"]
    options = {
        "max_new_tokens": 6,
        "use_cache": use_cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    stock = model.to(mesh.device).eval().generate(**batch, **options)
    seqshard.parallelize(model, mesh)
    if mesh.sp_rank == 0:
        assert_close(model.generate(**batch, **options).logits, stock.logits)
    assert model(**batch, output_log_probs=True).logits is None


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "gemma3"])
@pytest.mark.slow
def test_generate_is_stock_and_needs_no_other_rank(ranks, model_type, use_cache):
    ranks(sp=2).run(generate_on_one_rank, tiny(model_type), use_cache)


@torch.no_grad()
def decode_by_hand(mesh, model):
    ids = DOCUMENTS[0].ids[None].to(mesh.device)
    expected = model.to(mesh.device)(ids).logits[:, -1:]
    cache = seqshard.parallelize(model, mesh)(ids[:, :-1], use_cache=True).past_key_values
    assert_close(model(ids[:, -1:], torch.ones_like(ids), past_key_values=cache).logits, expected)


def test_a_hand_written_decoding_loop_gets_its_cache(ranks):
    ranks(sp=2).run(decode_by_hand, tiny())


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "rope_theta": 1e4}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 8.0], "factor": 8.0}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "llama",
            {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        ),
        ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
    ],
)
def test_rotary_frequencies_follow_the_full_batch(ranks, model_type, settings):
    model, documents = tiny(model_type, **settings), make_documents([7, 30, 5])
    # The reference gets the same frequencies, by taking its tables from the start of the longest document's.
    reference = copy.deepcopy(model)
    tables = reference.model.rotary_emb(torch.zeros(1), torch.arange(30)[None])
    reference.model.rotary_emb.forward = lambda x, position_ids: [table[:, : x.shape[1]] for table in tables]
    loss = mean_loss(reference, documents)
    loss.backward()
    assert abs(loss - reference_step(model, documents)[0]) > 10 * LOSS_TOLERANCE
    assert_matches_reference(ranks(sp=3), model, documents, expected=(loss.item(), gradients_of(reference)))


def same_batch_twice_under_ddp(mesh, model):
    model = torch.nn.parallel.DistributedDataParallel(seqshard.parallelize(model.to(mesh.device), mesh))
    batch = to_device(collate(make_documents([[40, 9][mesh.dp_rank]]))[0], mesh.device)
    losses = []
    for _ in range(3):
        losses.append(model(**batch).loss)
        losses[-1].backward()
    return {loss.item() for loss in losses}


def test_ddp_does_not_give_a_replica_another_ones_frequencies(ranks):
    model = tiny(max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    assert [len(losses) for losses in ranks(2, 2).run(same_batch_twice_under_ddp, model)] == [1] * 4


def dropout_steps(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    batch = to_device(collate(make_documents([16, 16]))[0], mesh.device)
    masks = []
    model.transformer.drop.register_forward_hook(lambda _, __, output: masks.append((output == 0).cpu()))
    gradients = []
    for reentrant in (None, True, False):
        torch.manual_seed(0)
        model.zero_grad()
        (model if reentrant is None else checkpointed(model, reentrant))(**batch).loss.backward()
        gradients.append(averaged_gradients(model))
    assert_close(gradients[1:], gradients[:1] * 2)
    model(**batch)
    return masks[0], masks[-1], torch.rand(()).item()


def test_dropout_differs_by_rank_and_step_but_not_when_recomputed(ranks):
    first, second = ranks(sp=2).run(dropout_steps, tiny("gpt2", embd_pdrop=0.5, attn_pdrop=0.3, resid_pdrop=0.2))
    assert not torch.equal(first[0], second[0])
    assert not torch.equal(first[0], first[1])
    assert first[2] == second[2], "the ranks' own random streams stay in step"


def test_an_adapter_that_came_after_parallelize_is_taken_in_and_the_options_stay():
    model = seqshard.parallelize(tiny("deepseek_v4"), seqshard.init_mesh(), tile_tokens=4, loss_backend="torch")
    options, adapted = options_of(model), with_lora(model, target_modules=["q_b_proj"])

    def trained_indexers():
        return [name for name, weight in adapted.named_parameters() if weight.requires_grad and "indexer" in name]

    assert trained_indexers()
    refresh_patches(adapted)
    assert not trained_indexers() and options_of(adapted) == options


def test_checkpointing_is_switched_without_a_deprecated_call():
    model = tiny()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        enable_checkpointing(model)
        assert model.model.layers[0].gradient_checkpointing
        disable_checkpointing(model)
    assert not model.model.layers[0].gradient_checkpointing


def test_a_new_file_among_the_families_registers_itself(tmp_path, monkeypatch):
    source = "from seqshard.patches.families.base import Family, register\nregister('newcomer')(Family)\n"
    (tmp_path / "newcomer.py").write_text(source)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    importlib.reload(seqshard.patches)
    del sys.modules[families.newcomer.__name__], families.newcomer
    assert FAMILIES.pop("newcomer") is seqshard.Family
