"""An image's tokens attend to each other both ways in Gemma 3 and 4, whatever else is turned on.

The tiny models' windows are shorter than their images, which is where the three masks differ.
"""

import pytest

import seqshard
from tests.rollout.common import assert_stock_log_probs, roll_out_on_ranks
from tests.support.cases import exhaustive_except
from tests.support.memory_options import ALL_MEMORY_OPTIONS, MEMORY_OPTIONS, with_memory_options
from tests.support.multimodal import multimodal_batch, multimodal_model, multimodal_sample
from tests.support.reference import reference_step, stock_step
from tests.support.samples import Image
from tests.support.stages import assert_trains_as_one_process
from tests.support.steps import assert_same_step, both_exchanges, sharded_step

pytestmark = pytest.mark.slow
GEMMAS = ["gemma3", "gemma4", "gemma4_unified"]
SETTINGS = {
    "checkpointed": {"reentrant": False},
    "reentrant": {"reentrant": True},
    "tiles": {"reentrant": None, **MEMORY_OPTIONS["tiles"]},
    "kept": MEMORY_OPTIONS["kept"],
    "all options": ALL_MEMORY_OPTIONS,
}


def samples_of(model_type):
    """Contiguous shards of 2 or 3 ranks cut an image."""
    return [
        multimodal_sample(model_type, "abcd", Image(3, 5), "c", Image(2, 2), "d"),
        multimodal_sample(model_type, "e", Image(4, 2), "fg", seed=1),
    ]


def step_with(mesh, model, batches, setting, exchange="auto", compiler=None):
    def prepare(model):
        model = with_memory_options(model, mesh, exchange=exchange, **SETTINGS[setting])
        return seqshard.compile_layers(model, backend=compiler) if compiler else model

    return sharded_step(mesh, model, batches, prepare=prepare, exchange=exchange)


def assert_exact(ranks, model, samples=None, step=sharded_step, **options):
    """Gives the number of tokens that the ranks have computed."""
    samples = samples or samples_of(model.config.model_type)
    results = ranks.run(step, model, [multimodal_batch(model.config.model_type, samples)], **options)
    assert_same_step(results[0], reference_step(model, samples))
    return sum(held for _, _, (held,) in results)


@pytest.mark.exhaustive
@both_exchanges
@pytest.mark.parametrize("sp", [2, 3, 1])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("model_type", GEMMAS)
def test_a_step_is_exact_with_each_memory_option(ranks, model_type, setting, sp, exchange):
    assert_exact(ranks(sp), multimodal_model(model_type), step=step_with, setting=setting, exchange=exchange)


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [("gemma3", "eager"), pytest.param("gemma4_unified", "aot_eager", marks=pytest.mark.exhaustive)],
)
def test_a_step_of_compiled_layers_is_exact(ranks, model_type, backend):
    assert_exact(ranks(2), multimodal_model(model_type), step=step_with, setting="kept", compiler=backend)


@pytest.mark.parametrize("model_type", exhaustive_except(GEMMAS, "gemma4_unified"))
def test_a_step_is_exact_on_a_gpu_whose_ranks_share_a_head(cuda_ranks, model_type):
    model = multimodal_model(model_type, num_attention_heads=3, num_key_value_heads=1)
    assert_exact(cuda_ranks(sp=2), model, exchange="all_to_all")


def test_layers_that_reuse_earlier_keys_are_exact(ranks):
    kinds = ["sliding_attention", "full_attention"] * 2
    assert_exact(ranks(3), multimodal_model("gemma4", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2))


def test_a_gemma_4_that_is_causal_stays_so(ranks):
    assert_exact(ranks(2), multimodal_model("gemma4", use_bidirectional_attention=None))


@pytest.mark.parametrize("model_type", exhaustive_except(GEMMAS, "gemma4_unified"))
def test_images_in_a_shared_prefix_and_in_branches_are_exact(ranks, model_type):
    start = ("a prefix of some length", Image(3, 5))
    ends = [("b", Image(2, 2), "c"), ("d", Image(2, 3)), ("efg",)]
    samples, shared = (
        [multimodal_sample(model_type, *start, *end) for end in ends],
        multimodal_sample(model_type, *start),
    )
    computed = assert_exact(ranks(3), multimodal_model(model_type), samples)
    assert computed <= sum(map(len, samples)) - 2 * len(shared)


@pytest.mark.parametrize("model_type", exhaustive_except(GEMMAS, "gemma3"))
def test_masked_tokens_before_an_image_stay_hidden(ranks, model_type):
    model, batch = multimodal_model(model_type), multimodal_batch(model_type, samples_of(model_type), "right_padded")
    batch["attention_mask"][0, 2:4] = 0
    batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(ranks(2).run(sharded_step, model, [batch])[0], stock_step(model, batch))


@pytest.mark.parametrize("model_type", exhaustive_except(GEMMAS, "gemma4_unified"))
def test_a_rollout_has_the_log_probs_of_the_stock_forward(ranks, model_type):
    model, prompts = multimodal_model(model_type), samples_of(model_type)
    special = list(range(259, model.config.text_config.vocab_size))
    samples, _ = ranks(2).run(roll_out_on_ranks, model, prompts, max_new_tokens=4, suppress_tokens=special)[0]
    assert_stock_log_probs(model, prompts, samples)


def test_each_pipeline_stage_knows_the_images(ranks, tmp_path):
    model, samples = multimodal_model("gemma4_unified"), samples_of("gemma4_unified") * 2
    assert_trains_as_one_process(ranks(pp=2), model, tmp_path, samples)
