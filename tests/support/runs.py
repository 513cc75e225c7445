"""Short runs that save a checkpoint at every step, as a script and as a recipe, and what they leave in a folder."""

from functools import partial

from transformers import AutoModelForCausalLM, TrainerCallback

from seqshard import CheckpointError
from seqshard.errors import RecipeError
from tests.support.chats import chat
from tests.support.launchers import launched
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import make_trainer

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "per_device_train_batch_size": 1}


def script(mesh, model, folder, resume=None, trainer=None, kind=None, environment=None, saves=True, **arguments):
    """`model` may be a folder to load. Gives the refusal's message, if there is one."""
    with launched(environment or {}):
        model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
        made = make_trainer(mesh, model, folder, trainer, kind, **{**SAVING, **arguments})
        try:
            made.train(resume)
            if saves:
                made.save_model(None if saves is True else saves)
        except CheckpointError as error:
            return str(error)


def outcome(ranks, *arguments, **options):
    """Of `script`, which must be the same on all ranks."""
    (message,) = set(ranks.run(script, *arguments, **options))
    return message


def small_recipe(folder):
    """Gives a function of overrides. The run has four steps."""
    save_tiny(folder, "llama")
    (folder / "train.jsonl").write_text("\n".join(chat(f"Count to {n}", "1234"[:n]) for n in range(1, 5)))
    data = f"data.train={folder}/train.jsonl", "data.eval=null", "data.max_length=64", "data.packing=false"
    steps = "train.max_steps=4", "train.accumulation_steps=1", "train.save_steps=1", "train.optimizer=sgd"
    return partial(recipe_in, folder, "smollm2-135m", "sp=2", *data, *steps)


class StopAfter(TrainerCallback):
    def __init__(self, step):
        self._step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self._step:
            raise RecipeError("stopped")


def stop_after_three(trainer):
    trainer.add_callback(StopAfter(3))


def launch(ranks, recipe, stops=False):
    """A recipe's message, which must be the same on all ranks."""
    (message,) = set(ranks.run(fine_tune, [recipe] * ranks.dp, prepare=stop_after_three if stops else None))
    return message


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def checkpoint_names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))
