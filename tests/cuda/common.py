"""The shipped recipes at a size for the simulated device."""

import json

from safetensors.torch import load_file

from seqshard.recipe.schema import load_recipe
from tests.support.agents import TEMPLATE
from tests.support.commands import ROOT
from tests.support.launchers import launcher
from tests.support.recipes import fine_tune, recipe_in
from tests.support.simulated_cuda import counted

# The type of each recipe's model.
SHIPPED = {
    "deepseek-v3": "deepseek_v3",
    "deepseek-v4-flash-lora": "deepseek_v4",
    "gemma-3-4b": "gemma3",
    "glm-4.1v-9b": "glm4v",
    "glm-5-lora": "glm_moe_dsa",
    "nemotron-3-nano-lora": "nemotron_h",
    "qwen2-vl-2b": "qwen2_vl",
    "qwen2.5-72b-lora": "qwen2",
    "qwen2.5-omni-7b": "qwen2_5_omni_thinker",
    "qwen2.5-vl-7b-sp2": "qwen2_5_vl",
    "qwen2.5-vl-7b-sp4": "qwen2_5_vl",
    "qwen3-1.7b": "qwen3",
    "qwen3-30b-a3b": "qwen3_moe",
    "qwen3-8b-128k": "qwen3",
    "qwen3-vl-2b": "qwen3_vl",
    "qwen3.5-35b-a3b": "qwen3_5_moe",
    "qwen3.5-9b": "qwen3_5",
    "qwen4": "qwen4",
    "smollm2-135m": "llama",
    "smollm2-135m-distill": "llama",
    "smollm2-135m-dpo": "llama",
    "smollm2-135m-grpo": "llama",
    "smollm2-135m-ppo": "llama",
    "smollm2-135m-qlora": "llama",
    "smollm2-135m-reward": "llama",
    "smollm2-135m-tools-grpo": "llama",
}
MESHES = {"ddp": {"sp": 2, "pp": 1}, "fsdp2": {"sp": 2, "pp": 1}, "pp": {"sp": 1, "pp": 2}}


def mean_id(completion_ids):
    """The shipped rewards are the same for all of a random model's responses, which would teach it nothing."""
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]


def small_recipe(folder, name, way, *overrides):
    """On two ranks, with few targets in a step: Triton's interpreter takes milliseconds for each."""
    shipped = recipe_in(folder, name)
    small = [f"{key}={size}" for key, size in MESHES[way].items()]
    small += ["train.batch_size=1", "train.accumulation_steps=2", "data.eval=null", "data.workers=0"]
    small += ["model.quantization=null"]  # the simulated device has no kernels of bitsandbytes
    if way != "pp" and load_recipe(ROOT / f"recipes/{name}.yaml").ep > 1:
        small += ["ep=2"]
    if shipped.method == "distill":  # the cross-entropy moves the student away from its copy
        small += [f"distill.teacher={folder}/model", "distill.cross_entropy_weight=0.5"]
    if shipped.data_method == "sft":
        small += ["data.packing=false"]
    if shipped.is_online:
        small += ["rl.num_samples=2", "rl.max_new_tokens=4"]
        small += [f"rl.reward_functions=[recipes.rewards:correct, {__name__}:mean_id]"]
    if shipped.rl.tools:  # the tiny tokenizer's own template lists none
        (folder / "tools.jinja").write_text(TEMPLATE)
        small += [f"data.chat_template={folder}/tools.jinja"]
    return recipe_in(folder, name, *small, *overrides)


def counted_run(mesh, recipe, environment, prepare=None):
    with counted() as counts:
        assert (mistake := fine_tune(mesh, [recipe], environment, prepare)) is None, mistake
    return counts


def train(ranks, recipe, way, prepare=None):
    """Each rank's counts. `ranks` is a fixture."""
    return ranks(**MESHES[way], ep=recipe.ep).run(counted_run, recipe, None if way == "pp" else launcher(way), prepare)


def logged(folder, name="loss"):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in history if name in entry]


def saved_weights(folder):
    """The model or the adapter, and any value head."""
    return {f"{path.name}: {key}": one for path in folder.glob("*.safetensors") for key, one in load_file(path).items()}
