"""The shipped recipes, with a tiny model in the place of the named one."""

from seqshard import CheckpointError
from seqshard.errors import DataError, RecipeError
from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import load_recipe
from seqshard.recipe.sharding import sharding_environment
from tests.support.chats import byte_tokenizer
from tests.support.commands import ROOT
from tests.support.launchers import assert_sharded, launched, scale_down
from tests.support.models import tiny
from tests.support.vision import ALL_VISION_TYPES, tiny_processor


def save_tiny(folder, model_type, **overrides):
    if model_type not in ("gpt2", "gpt_bigcode", "gpt_oss", "opt"):  # room for the samples, at a token for each byte
        overrides.setdefault("max_position_embeddings", 4096)
    if model_type in ALL_VISION_TYPES:
        processor = tiny_processor(model_type)
    else:
        processor = byte_tokenizer()
        overrides["vocab_size"] = len(processor)
    tiny(model_type, **overrides).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")


def recipe_in(folder, name, *overrides):
    path = ROOT / f"recipes/{name}.yaml"
    here = [
        "sharding=null",
        "ep=1",
        "data.chat_template=null",
        f"model.name={folder}/model",
        f"output_dir={folder}/out",
        f"data.train={ROOT / load_recipe(path).data.train}",
    ]
    # One step must move even bf16 weights.
    return load_recipe(path, [*here, "train.warmup_steps=0", "train.learning_rate=0.05", *overrides])


def fine_tune(mesh, recipes, launcher=None, prepare=None):
    """`recipes` has one for each replica. Gives the message of the mistake that stopped it, if any."""
    with launched(launcher or {}):
        try:
            job = FineTuning(recipes[mesh.dp_rank], mesh)
            scale_down(job.trainer)
            if prepare:
                prepare(job.trainer)
            job.run()
        except (CheckpointError, DataError, RecipeError) as error:
            return str(error)
        if launcher or (job.recipe.sharding and mesh.world_size > 1 and mesh.pp_size == 1):
            with sharding_environment(job.recipe):
                assert_sharded(job.trainer)
