"""A plan as a recipe, and how to launch it."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from seqshard.errors import one_line
from seqshard.plan.choices import KEYS, Choice, Cluster, PlanError
from seqshard.recipe.schema import FORMAT_VERSION, Recipe, make_recipe

_CONFIG = "model.config."


def check_target(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise PlanError(f"{path} exists, and --write replaces no file. Name another, or remove that one.")
    if not path.parent.is_dir():
        raise PlanError(f"--write {path} is in no folder that exists. Make {path.parent} first.")


def write_recipe(
    path: Path, recipe: Recipe, cluster: Cluster, length: int, choice: Choice, context_keys: dict[str, Any]
) -> None:
    """With the keys that the user has set, the plan's, and those that extend the model's context to `length`."""
    settings: dict[str, Any] = {"version": FORMAT_VERSION, "sp": 1, "pp": 1}
    settings |= recipe.model_dump(mode="json", exclude_unset=True)
    if choice.pp != recipe.pp:
        settings.pop("layer_ranges", None)
    settings["model"].pop("rope_scaling", None)
    chosen = {KEYS[name]: getattr(choice, name) for name in KEYS}
    for key, value in {"data.max_length": length, **chosen, **context_keys}.items():
        if key.startswith(_CONFIG):
            settings["model"]["config"] = (settings["model"].get("config") or {}) | {key.removeprefix(_CONFIG): value}
            continue
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    make_recipe(settings, (), str(path))
    comment = "".join(f"# {one_line(line)}\n" for line in how_to_launch(path, cluster, choice).splitlines())
    text = comment + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise PlanError(f"{path} cannot be written ({error.strerror}). Name another file for --write.") from None


def how_to_launch(path: Path, cluster: Cluster, choice: Choice) -> str:
    """No key of a recipe holds the number of ranks or the way of sharding."""
    where = ""
    command = (
        f"accelerate launch --config_file recipes/accelerate/{choice.sharding}.yaml --num_processes {cluster.gpus}"
    )
    if cluster.nodes > 1:
        where = " on each node, with its number as NODE_RANK and the first one's address as MAIN_HOST"
        command += f' --num_machines {cluster.nodes} --machine_rank "$NODE_RANK" --main_process_ip "$MAIN_HOST"'
        command += " --main_process_port 29500"
        command += " --deepspeed_multinode_launcher standard" * choice.needs_deepspeed
    recipe = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    return f"Launch it{where}:\n  {command} -m seqshard train {recipe}"
