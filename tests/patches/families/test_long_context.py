"""Families with recurrent, convolutional, sparse or chunked layers, loaded from a folder as a user's model is.

tests/verification has their memory options, pipeline stages and load-balancing loss.
"""

from functools import cache, partial

import pytest
import torch

from scripts.architectures import default_config
from seqshard.patches.families.base import FAMILIES, registered_family
from seqshard.patches.parallelize import freeze_unreached
from seqshard.patches.structure import auto_class_of
from seqshard.recipe.lora_targets import _takes_adapter
from seqshard.rollout import prefill
from seqshard.verification.subject import without_noise
from seqshard.verification.tiny import random_model, shrink
from tests.rollout.common import arguments_of, assert_stock_log_probs, parallel, roll_out, stock_greedy, tokens_of
from tests.support.batches import Document, collate, make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, with_lora
from tests.support.reference import reference_step
from tests.support.routed import batches_of, over_replicas
from tests.support.sharding import SHARDINGS, ddp_steps
from tests.support.steps import assert_matches_reference, assert_same_step, checkpointed, sharded_step
from tests.support.trees import assert_shared_step_matches_reference, forest

pytestmark = [pytest.mark.slow, pytest.mark.recent]

TYPES = sorted(
    name for name, family in FAMILIES.items() if (family.mixers or name.startswith("llama4")) and name not in CORE_TYPES
)
# A kind of layer each: Mamba2, KDA, the short convolution, an indexer of blocks and one of tokens, and chunks.
MAIN = ["nemotron_h", "kimi_linear", "lfm2", "qwen4_moe_text", "glm_moe_dsa", "llama4_text"]
main_types = pytest.mark.parametrize("model_type", exhaustive_except(TYPES, *MAIN))
ORDINARY = range(12, 12 + 67)
"""Ids that are no model's special tokens."""


def ordinary(documents):
    first = ORDINARY.start
    return [Document(one.ids + first, one.labels.where(one.labels < 0, one.labels + first)) for one in documents]


# Three are shorter than a convolution's kernel. The longest has more keys than any budget, and spans three ranks.
DOCUMENTS = ordinary(make_documents([9, 2, 1, 47, 3, 11]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder_of(model_type):
        model = random_model(shrink(without_noise(default_config(model_type))))
        model.save_pretrained(folder := tmp_path_factory.mktemp(model_type))
        return Saved(auto_class_of(model.config), folder)

    return folder_of


class Saved:
    """Each rank loads it, since sending a loaded model would drop what `from_pretrained` has set on it."""

    def __init__(self, auto_class, folder):
        self.auto_class, self.folder, self._expected = auto_class, folder, None

    def __getstate__(self):
        return vars(self) | {"_expected": None}

    def load(self, **options):
        model = self.auto_class.from_pretrained(self.folder, **options).train()
        if model.config.get_text_config() is not model.config:
            freeze_unreached(model)  # an encoder that no medium runs, or a part of one
        return model

    def stock(self):
        return self.load(attn_implementation="eager")

    @property
    def expected(self):
        self._expected = self._expected or reference_step(self.stock(), DOCUMENTS)
        return self._expected


def loaded(function, mesh, model, *arguments, **options):
    return function(mesh, model.load(), *arguments, **options)


loaded_step = partial(loaded, sharded_step)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["packed", "left_padded"])
@pytest.mark.parametrize(("sp", "dp"), [(2, 1), (3, 1), (4, 1), (2, 2)])
@main_types
def test_every_mesh_is_exact_packed_and_padded(ranks, saved, model_type, sp, dp, form):
    model, replicas = saved(model_type), over_replicas(DOCUMENTS, dp)
    assert_matches_reference(ranks(sp, dp), model, *replicas, form=form, expected=model.expected, step=loaded_step)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reentrant", [False, True])
@main_types
def test_a_prefix_tree_is_exact_under_checkpointing(ranks, saved, model_type, reentrant):
    # Mistral Large 4's layers share keys, so it refuses the reentrant kind.
    prepare = partial(checkpointed, reentrant=reentrant and model_type != "mistral_large4")
    assert_shared_step_matches_reference(ranks(3), saved(model_type).stock(), ordinary(forest()), prepare=prepare)


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps", SHARDINGS.values())
@main_types
def test_sharded_weights_are_exact_with_empty_shards(ranks, saved, model_type, steps):
    model = saved(model_type)
    splits = [[DOCUMENTS[2:3], DOCUMENTS[:2] + DOCUMENTS[3:]], [DOCUMENTS, []]]
    for actual in ranks(2, 2).run(partial(loaded, steps), model, [batches_of(split) for split in splits])[0]:
        assert_same_step(actual, model.expected)


@pytest.mark.extras
@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, "glm_moe_dsa"))
def test_lora_on_every_linear_layer_is_exact_under_ddp(ranks, saved, model_type):
    # In fp64, since no adapter's name shows that its layer is recurrent, and has the wider limit.
    (model := saved(model_type).stock()).double().set_experts_implementation("eager")
    modules = registered_family(model).decoder(model).modules()
    linear = {module for module in modules if type(module) is torch.nn.Linear}
    names = [name for name, module in model.named_modules() if module in linear]
    model = with_lora(
        model, target_modules=[name for name in names if ".indexer." in name or _takes_adapter(model, name)]
    )
    for actual in ranks(sp=2).run(ddp_steps, model, [batches_of([DOCUMENTS])] * 2)[0]:
        assert_same_step(actual, reference_step(model, DOCUMENTS))


def prefilled(mesh, model):
    return prefill(parallel(mesh, model), **arguments_of(DOCUMENTS), weights_version="1")


def greedy_with_and_without(mesh, model, handoffs, options):
    model, options = parallel(mesh, model), {"temperature": 0, "weights_version": "1", **options}
    return roll_out(model, DOCUMENTS, **options)[0], *roll_out(model, DOCUMENTS, handoffs=handoffs, **options)


@main_types
def test_greedy_rollouts_are_stock_generates_also_from_a_handoff(ranks, saved, model_type):
    model, stock = saved(model_type), saved(model_type).stock()
    options = {"suppress_tokens": sorted({*range(stock.config.get_text_config().vocab_size)} - {*ORDINARY})}
    handoffs = ranks(sp=3).run(partial(loaded, prefilled), model)[0]
    samples, handed, counters = ranks(sp=2).run(partial(loaded, greedy_with_and_without), model, handoffs, options)[0]
    assert counters.prefilled_tokens == 0
    assert tokens_of(samples) == tokens_of(handed) == [[stock_greedy(stock, one, **options)] for one in DOCUMENTS]
    assert_stock_log_probs(stock, DOCUMENTS, samples)
    assert_stock_log_probs(stock, DOCUMENTS, handed)


def half_step(mesh, model, batches, autocast):
    with torch.autocast(mesh.device.type, torch.bfloat16, enabled=autocast):
        return sharded_step(mesh, model.load(dtype=torch.float32 if autocast else torch.bfloat16), batches)[:2]


def total_error(step, exact):
    squares = [(step[1][name].double() - exact[1][name]).square().sum() for name in step[1]]
    return torch.stack(squares).sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, *MAIN[:1]))
def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, saved, model_type, autocast):
    """Rounding flips a choice of experts or keys now and then in either model, so batches count by their median."""
    model, ratios = saved(model_type), []
    exact = model.stock()
    stock = exact if autocast else model.load(dtype=torch.bfloat16, attn_implementation="eager")
    for seed in range(5):
        documents = ordinary(make_documents([31, 14], seed=seed))
        ours = ranks(sp=2).run(half_step, model, [collate(documents)[0]], autocast)[0]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            theirs = reference_step(stock, documents)
        expected = reference_step(exact, documents)
        ratios.append((total_error(ours, expected) / total_error(theirs, expected)).sqrt())
    assert torch.stack(ratios).median() <= 1.5, ratios
