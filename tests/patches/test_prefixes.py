"""Documents that begin alike are computed once, and give what each would give alone."""

import copy
from functools import partial

import pytest
import torch

import seqshard
from seqshard.loss import chunks
from seqshard.loss.fused import TokenScores
from seqshard.loss.objectives import AGGREGATIONS
from seqshard.notices import say_once
from seqshard.patches.state import patch_of, shadowed
from tests.patches.test_classifier import classifier, logits_and_gradients
from tests.patches.test_objectives import KINDS, Case, accumulated_step
from tests.patches.test_objectives_edges import with_value_head
from tests.support.batches import FORMS, Document, collate, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import ALL_MEMORY_OPTIONS, with_memory_options
from tests.support.models import model_of, tiny, with_lora
from tests.support.reference import (
    assert_same_gradients,
    document_statistics,
    gradients_of,
    reference_step,
    stock_step,
    token_accuracy,
)
from tests.support.samples import Image, Video, sample
from tests.support.sharding import SHARDINGS
from tests.support.stages import assert_trains_as_one_process
from tests.support.steps import (
    assert_close,
    assert_same_step,
    assert_within_bf16_limit,
    averaged_gradients,
    every_mesh,
    in_own_precision,
    precision_of,
    raised_by,
    sharded_step,
)
from tests.support.trees import assert_shared_step_matches_reference, branching, distinct_tokens, forest, group

GROUP = group(20, [3, 5, 1])
FAMILIES = ["llama", "gemma2", "gpt_oss", "mixtral", "qwen3_5_moe_text", "deepseek_v4"]


@pytest.mark.slow
@pytest.mark.exhaustive
@every_mesh
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_forest_matches_each_document_alone(ranks, model_type, sp, dp):
    assert_shared_step_matches_reference(ranks(sp, dp), tiny(model_type), *[forest(), GROUP][:dp])


@pytest.mark.parametrize("form", exhaustive_except(FORMS, "left_padded", "shift_labels"))
def test_any_form_of_a_batch_is_shared(ranks, form):
    assert_shared_step_matches_reference(ranks(2), tiny(), forest(), form=form)


def test_one_replica_may_share_while_another_does_not(ranks):
    assert_shared_step_matches_reference(ranks(2, 2), tiny("mixtral"), branching((0, 0, 9), (0, 0, 4)), GROUP)


@pytest.mark.slow
def test_the_triton_backend_and_an_adapter_on_the_head_take_shared_rows(ranks):
    model = with_lora(tiny(tie_word_embeddings=False), target_modules=["q_proj", "lm_head"])
    assert_shared_step_matches_reference(ranks(2), model, forest(), backend="triton")


@pytest.mark.slow
def test_bf16_is_within_its_limit(ranks):
    assert_within_bf16_limit(ranks(2), tiny(), [forest(seed) for seed in range(6)])


def in_small_chunks(mesh, step, *args):
    with shadowed(chunks, "default_chunk_rows", lambda weight: 7):
        return step(mesh, *args)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("kind", exhaustive_except(KINDS, "ppo", "gspo", "own"))
def test_a_shared_target_has_each_documents_own_advantage(ranks, kind, aggregation):
    # A token-sum passes 100 here, where the stock model's own rounding in fp32 is over the tolerance.
    model = tiny().double() if aggregation == "token-sum" else model_of()
    case, step = Case(model, [[forest(), GROUP]], kind, aggregation), partial(in_own_precision, step=accumulated_step)
    actual = ranks(2, 2).run(in_small_chunks, step, model, case.batches())[0]
    with precision_of(model):
        expected = case.expected()
    assert_same_step(actual, expected)
    assert actual[2] == pytest.approx(expected[2], rel=1e-5)


def with_scores(mesh, model, batch):
    scores = TokenScores(mesh.device)
    with patch_of(seqshard.parallelize(model.to(mesh.device), mesh)).scoring(scores):
        model(**to_device(batch, mesh.device))
    return scores.sums.cpu()


def test_logged_scores_count_a_target_for_each_document(ranks):
    model, documents = tiny(), forest()
    for one in documents:
        one.labels[1::3] = model(one.ids[None]).logits[0, :-1:3].argmax(1)
    nll, hits, _, targets = sum(ranks(2).run(in_small_chunks, with_scores, model, collate(documents)[0])).tolist()
    assert targets == sum(int((one.labels[1:] != -100).sum()) for one in documents)
    assert nll / targets == pytest.approx(reference_step(model, documents)[0], abs=1e-5)
    assert hits / targets == pytest.approx(token_accuracy(model, documents)) and hits


def head_rows(mesh, model, batch):
    seqshard.parallelize(model.to(mesh.device), mesh)
    rows = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[-2]))
    log_probs = model(**to_device(batch, mesh.device), output_log_probs=True).log_probs
    return rows[-1], log_probs.detach().cpu()


def test_without_labels_the_head_scores_a_shared_prompt_once(ranks):
    model, documents = tiny(), [Document(one.ids, one.ids) for one in GROUP]
    batch = collate(documents)[0] | {"labels": None}
    (first, log_probs), (second, _) = ranks(2).run(head_rows, model, batch)
    assert first == second == (distinct_tokens(documents) - 1) / 2, "every token but the first is a target"
    assert_close(log_probs[0], torch.cat([document_statistics(model, one)[0] for one in documents]).detach())


@pytest.mark.parametrize("responses", [[3, 5], [1, 1], [0, 0]])
def test_the_head_rows_of_responses_are_split_over_the_ranks_that_hold_the_prompt_too(ranks, responses):
    model, documents = tiny(), group(30, responses)
    for one in documents:
        one.labels[30:] = one.ids[30:]
    results = ranks(4).run(head_rows, model, collate(documents)[0])
    assert [rows for rows, _ in results] == [max(sum(responses) // 4, 1)] * 4
    assert_close(results[0][1][0], torch.cat([document_statistics(model, one)[0] for one in documents]).detach())
    if any(responses):
        assert_shared_step_matches_reference(ranks(4), model, documents)


def weighted(values):
    return (values * torch.arange(values.numel(), device=values.device).view_as(values).cos()).mean()


def with_outputs(mesh, batch):
    """transformers records hidden states only for a class of which this process has built a model."""
    model = seqshard.parallelize(with_value_head(tiny()).to(mesh.device), mesh)
    batch = to_device(batch, mesh.device)
    values = model(**batch, output_values=True).token_values
    plain = model(**batch | {"labels": None}, output_hidden_states=True)
    outputs = [values[0], plain.logits[0], plain.hidden_states[1][0]]
    sum(map(weighted, outputs)).backward()
    return [one.detach().cpu() for one in outputs], averaged_gradients(model)


def test_values_logits_and_hidden_states_keep_their_shapes(ranks):
    model, documents = with_value_head(tiny()), forest()
    results = ranks(3).run(with_outputs, collate(documents)[0])
    alone = [model(one.ids[None], output_hidden_states=True) for one in documents]
    parts = [(model.value_head(one.hidden_states[-1])[..., 0], one.logits, one.hidden_states[1]) for one in alone]
    expected = [torch.cat(some, 1)[0] for some in zip(*parts, strict=True)]
    sum(map(weighted, expected)).backward()
    for outputs, gradients in results:
        assert_close(outputs, expected)
        assert_same_gradients(gradients, gradients_of(model))


def test_a_classifier_scores_each_document_even_one_that_ends_within_another(ranks):
    model, documents = classifier("llama"), forest()
    results = ranks(2).run(logits_and_gradients, model, collate(documents, "right_padded")[0])
    expected = torch.cat([model(input_ids=one.ids[None], use_cache=False).logits for one in documents])
    expected.sin().sum().backward()
    for logits, gradients in results:
        assert_close(logits, expected)
        assert_same_gradients(gradients, gradients_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", exhaustive_except([False, True], False))
@pytest.mark.parametrize("model_type", exhaustive_except(FAMILIES, "gpt_oss"))
@pytest.mark.parametrize("sp", exhaustive_except([1, 2], 2))
def test_the_memory_options_take_a_tree(ranks, sp, model_type, reentrant):
    options = ALL_MEMORY_OPTIONS | {"keep_attention": model_type != "deepseek_v4" and not reentrant}
    prepare = partial(on_own_mesh, reentrant=reentrant, **options)
    assert_shared_step_matches_reference(ranks(sp), tiny(model_type), forest(), prepare=prepare)


def on_own_mesh(model, **options):
    return with_memory_options(model, patch_of(model).mesh, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", exhaustive_except(SHARDINGS.values(), *(SHARDINGS[name].values[0] for name in ("fsdp2", "zero3")))
)
@pytest.mark.parametrize("model_type", exhaustive_except(FAMILIES, "mixtral"))
def test_sharded_weights_take_trees_and_plain_batches_in_turn(ranks, model_type, steps):
    model, plain = tiny(model_type), branching((0, 0, 9), (0, 0, 4))
    replicas = [[forest(), GROUP], [plain, forest(1)]]
    results = ranks(2, 2).run(steps, model, [[collate(documents)[0] for documents in step] for step in replicas])
    for actual, (first, second) in zip(results[0], replicas, strict=True):
        assert_same_step(actual, reference_step(model, first + second))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(FAMILIES, "mixtral"))
def test_pipeline_stages_pass_on_the_distinct_tokens(ranks, tmp_path, model_type):
    documents = [*group(20, [3, 5]), *group(17, [0, 4], seed=1), *branching((0, 0, 9), (0, 0, 4)), *forest()[2:4]]
    logs, _ = assert_trains_as_one_process(ranks(2, 1, 2), tiny(model_type), tmp_path, documents)[0]
    assert logs[0]["tokens_saved"] == round(37 / sum(map(len, documents[:4])), 4)


def with_dropout_on_the_last_stage(mesh, model, batch):
    seqshard.parallelize(model.to(mesh.device), mesh).train()
    with torch.no_grad():
        return model(**to_device(batch, mesh.device), output_log_probs=True).log_probs.cpu()


@pytest.mark.slow
def test_dropout_on_one_stage_keeps_all_stages_from_sharing(ranks):
    model, batch = tiny(), collate(branching((0, 0, 20), (0, 20, 0), masked=0), "right_padded")[0]
    model.model.layers[1].self_attn.attention_dropout = 0.5
    for log_probs in ranks(1, 1, 2).run(with_dropout_on_the_last_stage, model, batch):
        assert not torch.allclose(*log_probs)


def held_tokens(mesh, model, batch, **options):
    seqshard.parallelize(model.to(mesh.device), mesh, **options)
    held, said = [], []
    model.get_decoder().register_forward_hook(lambda _, __, output: held.append(output[0].shape[1]))
    with shadowed(seqshard.patches.prefixes, say_once.__name__, said.append):
        model(**to_device(batch, mesh.device))
    return held[0], said


@pytest.mark.parametrize(
    ("model_type", "rate"),
    [("gpt2", "resid_pdrop"), ("llama", "attention_dropout"), ("mixtral", "router_jitter_noise")],
)
def test_each_document_draws_its_own_dropout(ranks, model_type, rate):
    model, batch = tiny(model_type, **{rate: 0.1}), collate(GROUP)[0]
    ((held, (notice,)),) = ranks(1).run(held_tokens, model.train(), batch)
    assert held == sum(map(len, GROUP)) and "Set it to 0" in notice
    assert ranks(1).run(held_tokens, model.eval(), batch) == [(distinct_tokens(GROUP), [])]


@pytest.mark.parametrize("head", ["lm_head", "value_head"])
def test_dropout_in_a_head_alone_is_drawn_for_each_document(ranks, head):
    model = tiny(tie_word_embeddings=False)
    if head == "value_head":
        model.value_head = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(model.config.hidden_size, 1))
    else:
        model = with_lora(model, target_modules=[head], lora_dropout=0.1)
    ((held, (notice,)),) = ranks(1).run(held_tokens, model.train(), collate(GROUP)[0])
    assert held == sum(map(len, GROUP)) and "the head's dropout" in notice


def test_the_dropout_of_other_heads_is_no_obstacle(ranks):
    model = tiny("gpt2", summary_first_dropout=0.1).train()
    assert ranks(1).run(held_tokens, model, collate(GROUP)[0]) == [(distinct_tokens(GROUP), [])]


def test_sharing_can_be_turned_off(ranks):
    assert ranks(1).run(held_tokens, tiny(), collate(GROUP)[0], share_prefixes=False) == [(sum(map(len, GROUP)), [])]


def with_the_option_on_one_rank(mesh, model, batch):
    with torch.no_grad():
        return raised_by(held_tokens, mesh, model, batch, share_prefixes=mesh.sp_rank == mesh.pp_rank)


@pytest.mark.parametrize(("sp", "pp"), [(2, 1), (1, 2)])
def test_ranks_that_differ_in_the_option_are_told_so(ranks, sp, pp):
    for message in ranks(sp, 1, pp).run(with_the_option_on_one_rank, tiny(), collate(GROUP)[0]):
        assert message.startswith("BatchError") and "share_prefixes" in message


def embedding_gradients(mesh, model, embeds, labels):
    embeds = embeds.to(mesh.device).requires_grad_()
    seqshard.parallelize(model.to(mesh.device), mesh)(inputs_embeds=embeds, labels=labels).loss.backward()
    return embeds.grad.cpu()


def test_equal_rows_of_inputs_embeds_each_get_their_own_gradient(ranks):
    model, ids = tiny(), torch.stack([one.ids for one in group(20, [3, 3])])
    embeds = model.get_input_embeddings()(ids).detach()
    (gradient,) = ranks(1).run(embedding_gradients, model, embeds, ids)
    model(inputs_embeds=embeds.requires_grad_(), labels=ids).loss.backward()
    assert_close(gradient, embeds.grad)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gpt2", "position_ids"), ("gpt2", "token_type_ids"), ("mixtral", "attention_mask")],
)
def test_equal_ids_part_at_other_positions_token_types_or_holes(ranks, model_type, name):
    """The rows have a hole in common, and the last one differs from its 21st token on."""
    model, ids = tiny(model_type), branching((0, 0, 26))[0].ids.repeat(3, 1)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids).index_fill(1, torch.tensor([5]), 0)}
    batch[name] = batch.get(name, torch.arange(26).repeat(3, 1) * (name == "position_ids"))
    batch[name][2, 20 : 22 if name == "attention_mask" else 26] += -1 if name == "attention_mask" else 1
    batch["labels"] = ids.masked_fill(batch["attention_mask"] == 0, -100)
    *step, held = ranks(2).run(sharded_step, model, [batch])[0]
    assert_same_step(step, stock_step(model, batch))
    assert held == [(26 + 6) // 2]


def encoded_patches(mesh, model, batches):
    patches = []
    model.model.visual.patch_embed.register_forward_hook(lambda _, __, output: patches.append(len(output)))
    return *sharded_step(mesh, model, batches)[:2], patches[0]


def swapped_pixels(document):
    """Every patch keeps its sum."""
    document = copy.deepcopy(document)
    document.media["pixel_values"][-1] = document.media["pixel_values"][-1].flip(0)
    return document


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"], "qwen3_vl"))
def test_a_shared_image_is_encoded_once_and_another_with_equal_ids_apart(ranks, model_type):
    first, second = (sample(model_type, "look", Image(4, 4), "and", Image(2, 2), end) for end in ("yes", "no"))
    model, documents = tiny(model_type), [first, swapped_pixels(second), second]
    results = ranks(2).run(encoded_patches, model, [collate(documents)[0]])
    assert_same_step(results[0], reference_step(model, documents))
    assert sum(patches for _, _, patches in results) == 4 * (16 + 4 + 4)


@pytest.mark.slow
def test_equal_frames_at_another_frame_rate_have_other_positions(ranks):
    documents = [sample("qwen2_5_vl", "a" * 16, Video(6, 2, 2, fps), "end") for fps in (0.4, 0.4, 3)]
    assert torch.equal(documents[0].ids, documents[2].ids)
    model = tiny("qwen2_5_vl")
    *step, held = ranks(1).run(sharded_step, model, [collate(documents)[0]])[0]
    assert_same_step(step, reference_step(model, documents))
    assert len(documents[0]) < held[0] < 2 * len(documents[0])
