"""A forward with `routed_experts` equals the stock model with its routers forced to those experts."""

import copy
import random

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import seqshard
from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.rollout import generate, prefill
from seqshard.verification.tiny import random_model
from tests.properties.draws import draw_forks, naming, seeds
from tests.rollout.common import arguments_of, continued, mixed_prompts, parallel, placeholders
from tests.support.batches import Document, collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.forced import GATES, ForcedOperator, forced_by_hand, routers_of, shake_routers, stock_choices
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, document_statistics, gradients_of, losses, mean_loss
from tests.support.shrunk import shrunk_config
from tests.support.steps import MESHES, assert_same_step, averaged_gradients, checkpointed, raised_by
from tests.support.trees import branching, distinct_tokens, group

slow = pytest.mark.slow
ROUTER_TYPES = (
    *("afmoe", "axk1", "axk2", "cohere2_moe", "deepseek_ocr2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "dots1"),
    *("ernie4_5_moe", "ernie4_5_vl_moe", "exaone_moe", "flex_olmo", "gemma4_text", "glm4_moe", "glm4_moe_lite"),
    *("glm4v_moe", "glm_moe_dsa", "gpt_oss", "hunyuan_v1_moe", "hy_v3", "laguna", "llama4_text", "mellum"),
    *("mimo_v2_flash", "minimax", "minimax_m2", "mistral4", "mixtral", "nemotron_h", "olmoe", "qwen2_moe"),
    *("qwen3_5_moe_text", "qwen3_moe", "qwen3_next", "qwen3_omni_moe_thinker", "qwen3_vl_moe", "solar_open", "step3p7"),
    "zaya",
)
RECENT_TYPES = (
    *("aria_text", "bailing_hybrid", "beam", "dbrx", "dots3_note_text", "ergo", "flint", "glm5_next", "granitemoe"),
    *("granitemoehybrid", "granitemoeshared", "hy_v4", "jamba", "kimi_linear", "kolibri1", "lara_mini", "lfm2_moe"),
    *("longcat_flash", "minicpm5_moe", "minimax_m3_vl_text", "mistral_large4", "muse_spark", "param2moe"),
    *("qwen4_exp_text", "qwen4_moe_text", "sarvam_mla", "sarvam_moe"),
)
_SETTINGS = {
    "deepseek_v2": {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16},
}


def shrunk(model_type):
    return random_model(shrunk_config(model_type, **_SETTINGS.get(model_type, {}))).eval()


@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        [
            *ROUTER_TYPES,  # DeepSeek-V2's grouped form is forced by hand below
            *(pytest.param(name, marks=pytest.mark.recent) for name in RECENT_TYPES),
        ],
        *("dbrx", "ernie4_5_moe", "gemma4_text", "llama4_text", "longcat_flash", "zaya"),
    ),
)
def test_every_family_replays_its_rollout_after_the_routers_have_changed(model_type):
    stock = shrunk(model_type)
    model, prompt = parallel(mesh := seqshard.init_mesh(), copy.deepcopy(stock)), Document(*[torch.arange(20, 36)] * 2)
    ((sample,),) = generate(model, [prompt.ids.tolist()], max_new_tokens=4, temperature=0, record_routing=True)
    document = continued(prompt, sample.tokens)
    document.labels[:] = document.ids
    free = -document_statistics(shake_routers(stock), document)[0].sum() / (len(document) - 1)
    with ForcedOperator(stock, document, sample.routed_experts.tensor()):
        forced = -document_statistics(stock, document)[0].sum() / (len(document) - 1)
    forced.backward()
    assert abs(forced - free) > 10 * LOSS_TOLERANCE

    batch = to_device(collate([document])[0], mesh.device)
    loss = shake_routers(model)(**batch, routed_experts=sample.routed_experts, output_router_logits=False).loss
    loss.backward()
    ours, theirs = gradients_of(model.cpu()), gradients_of(stock)
    assert_same_step((loss.item(), ours), (forced.item(), {name: theirs[name] for name in ours}))


def _record(mesh, model, documents, **options):
    model = parallel(mesh, model)
    options |= {"num_samples": 3, "max_new_tokens": 9, "stop_tokens": range(3, 9), "record_routing": True}
    samples = generate(model, **arguments_of(documents[mesh.dp_rank]), suppress_tokens=placeholders(model), **options)
    return [[(one.tokens, one.routed_experts.tensor()) for one in own] for own in samples]


@slow
@pytest.mark.parametrize(
    ("model_type", "mesh", "options"),
    [
        ("qwen3_vl_moe", {"sp": 4}, {"max_prefill_tokens": 4, "max_batch_size": 2}),
        ("deepseek_v3", {"sp": 2, "dp": 2, "ep": 4}, {}),
        ("gpt_oss", {"sp": 2}, {"speculative_tokens": 3, "top_k": 2}),
    ],
    ids=str,
)
def test_a_rollout_records_what_the_stock_routers_choose_on_its_samples(ranks, model_type, mesh, options):
    model, prompts = tiny_moe(model_type).eval(), mixed_prompts(model_type)
    if "speculative_tokens" in options:  # each pair of tokens has occurred, so there are drafts, some of them right
        prompts = [
            continued(one, samples[0][0] + one.ids[-3:].tolist())
            for one, samples in zip(
                prompts, _record(seqshard.init_mesh(), copy.deepcopy(model), [prompts], temperature=0), strict=True
            )
        ]
    replicas = [prompts, []][: mesh.get("dp", 1)]
    for rank, found in enumerate(ranks(**mesh).run(_record, model, replicas, **options)):
        for prompt, samples in zip(replicas[rank // mesh["sp"]], found, strict=True):
            for tokens, experts in samples:
                assert experts[:-1].tolist() == stock_choices(model, continued(prompt, tokens))[:-1].tolist()
                assert (experts[-1] == -1).all()


def batch_with(documents, experts, form="packed"):
    """At padding it has what would be refused anywhere else."""
    batch, places = collate(documents, form)
    if documents:
        batch["routed_experts"] = torch.full((*batch["input_ids"].shape, *experts[0].shape[1:]), 999)
    for (row, column), own in zip(places, experts, strict=True):
        batch["routed_experts"][row, column : column + len(own)] = own
    return batch


def _replayed_step(mesh, model, batches, reentrant=None, compiles=False, **options):
    model = seqshard.parallelize(model.to(mesh.device), mesh, **options)
    if reentrant is not None:
        checkpointed(model, reentrant)
    if compiles:
        seqshard.compile_layers(model, backend="aot_eager")
    held = []
    model.get_decoder().register_forward_hook(lambda _, __, output: held.append(output[0].shape[1]))
    output = model(**to_device(batches[mesh.dp_rank], mesh.device))
    output.loss.backward()
    return output.loss.item(), averaged_gradients(model), output.expert_load.tolist(), held[0]


def assert_replays(ranks, model, replicas, experts, form="packed", **options):
    """`experts` has those of each replica's documents."""
    batches = [batch_with(*both, form) for both in zip(replicas, experts, strict=True)]
    results = ranks.run(_replayed_step, model, batches, **options)
    documents, model = [one for own in replicas for one in own], copy.deepcopy(model)
    free, in_order = mean_loss(model, documents), iter([one for own in experts for one in own] * 2)
    with forced_by_hand(model, lambda ids: next(in_order)):
        loss, load = mean_loss(model, documents), losses(model, documents).load
    loss.backward()
    assert abs(loss - free) > 10 * LOSS_TOLERANCE
    for result in results:
        assert_same_step(result, (loss.item(), gradients_of(model)))
        assert result[2] == load.tolist()
    return results


@slow
@seeds(5, 40)
def test_a_drawn_tree_replays_on_any_mesh_with_any_memory_option(ranks, seed):
    rng, (sp, dp), model_type = random.Random(seed), MESHES[(seed + seed // 5) % len(MESHES)], list(GATES)[seed % 5]
    model = shrunk(model_type).train() if model_type == "deepseek_v2" else tiny(model_type, max_position_embeddings=256)
    replicas = [branching(*draw_forks(rng), seed=seed), make_documents([rng.randint(1, 9)] * rng.randint(0, 2))][:dp]
    experts = [[stock_choices(model, one) for one in own] for own in replicas]
    for own in (one for some in experts for one in some):  # equal tokens that now differ cannot be computed as one
        own[rng.randrange(len(own))] = rng.choice([-1, own[0].clone()])
    options = {"reentrant": [False, True, None][seed % 3], "tile_tokens": rng.choice([None, 5])}
    options |= {"keep_attention": options["reentrant"] is False, "form": rng.choice(["packed", "left_padded"])}
    options |= {"compiles": seed == 39}  # which is slow
    with naming(model_type=model_type, sp=sp, dp=dp, **options):
        assert_replays(ranks(sp, dp), shake_routers(model), replicas, experts, **options)


@slow
def test_a_prompt_with_the_same_experts_is_still_computed_once(ranks):
    model, documents = tiny("mixtral"), group(40, [3, 5, 2])
    experts = [stock_choices(model, one) for one in documents]
    results = assert_replays(ranks(sp=2), shake_routers(model), [documents], [experts])
    assert sum(result[3] for result in results) == distinct_tokens(documents) == 50


DOCUMENT = make_documents([5])


def _with(change):
    return change(torch.tensor([1, 4]).repeat(1, 5, 2, 1))


def _at_third_token(experts):
    return _with(lambda given: given.index_put(tuple(torch.tensor([[0], [3], [1]])), torch.tensor(experts)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[1, 4]], "routed_experts is not a tensor"),
        (_with(lambda given: given[:, 1:]), r"has shape \[1, 4, 2, 2\], but the batch is \[1, 5\]"),
        (_with(torch.Tensor.float), "as integers"),
        (_with(lambda given: given[:, :, :1]), "has 1 layers of 2 experts for each token, but the model has 2"),
        (_with(lambda given: given[..., :1]), "has 2 layers of 1 experts"),
        *(
            (_at_third_token(experts), "wrong at row 0, position 3. .* from 0 to 5")
            for experts in ([0, 6], [2, 2], [-1, 2], [-2, -2], [0, 2**16 + 1])
        ),
    ],
)
def test_experts_that_do_not_fit_are_refused(given, message):
    with pytest.raises(BatchError, match=message):
        parallel(seqshard.init_mesh(), tiny("mixtral"))(**collate(DOCUMENT)[0], routed_experts=given)


def _differing_by_rank(mesh, model):
    experts = _at_third_token([0, 1 + mesh.sp_rank])
    return raised_by(parallel(mesh, model), **to_device(collate(DOCUMENT)[0], mesh.device), routed_experts=experts)


def test_the_ranks_of_a_group_must_have_the_same_experts(ranks):
    assert all("differ in their routed_experts" in one for one in ranks(sp=2).run(_differing_by_rank, tiny("mixtral")))


def test_a_call_that_wants_a_cache_does_not_ignore_the_experts():
    model, inputs = (
        parallel(mesh := seqshard.init_mesh(), tiny("mixtral").eval()),
        {"routed_experts": _with(torch.clone)},
    )
    inputs["input_ids"] = DOCUMENT[0].ids[None].to(mesh.device)
    assert torch.equal(model(**inputs, use_cache=True).logits, model(**inputs).logits)


def test_a_block_that_is_checkpointed_by_itself_is_refused():
    model = tiny("mixtral")
    model.model.layers[1].mlp = checkpoint_wrapper(model.model.layers[1].mlp)
    with pytest.raises(UnsupportedModelError, match="checkpoint entire layers"):
        parallel(seqshard.init_mesh(), model)(**collate(DOCUMENT)[0], routed_experts=_with(torch.clone))


def test_a_router_that_chooses_without_a_top_k_is_refused(monkeypatch):
    def by_sorting(router, states):
        logits = states.flatten(0, -2) @ router.weight.T
        weights, chosen = logits.softmax(1).sort(descending=True)
        return logits, weights[:, :2], chosen[:, :2]

    monkeypatch.setattr(type(routers_of(model := tiny("mixtral"))[0]), "forward", seqshard.token_wise(by_sorting))
    with pytest.raises(UnsupportedModelError, match="took no top 2 of 6 experts"):
        parallel(seqshard.init_mesh(), model)(**collate(DOCUMENT)[0], routed_experts=_with(torch.clone))


@pytest.mark.parametrize(("model_type", "message"), [("llama", "has no routers"), ("phimoe", "samples the experts")])
def test_a_rollout_whose_routing_could_not_be_replayed_is_refused(model_type, message):
    with pytest.raises(UnsupportedModelError, match=message):
        generate(parallel(seqshard.init_mesh(), shrunk(model_type)), [[5, 6]], max_new_tokens=1, record_routing=True)


def test_a_handoff_has_no_experts_to_record():
    model, options = parallel(seqshard.init_mesh(), tiny("mixtral")), {"prompts": [[5, 6]], "weights_version": 0}
    with pytest.raises(BatchError, match="A handoff does not hold its prompt's experts"):
        generate(model, max_new_tokens=1, handoffs=prefill(model, **options), record_routing=True, **options)
