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
    settings = planned_settings(recipe, {"data.max_length": length, **chosen_keys(choice), **context_keys})
    if choice.shard_size is None:
        del settings["shard_size"]
    if choice.ep == 1:
        del settings["ep"]
    make_recipe(settings, (), str(path))
    comment = "".join(f"# {one_line(line)}\n" for line in how_to_launch(path, cluster).splitlines())
    text = comment + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise PlanError(f"{path} cannot be written ({error.strerror}). Name another file for --write.") from None


def chosen_keys(choice: Choice) -> dict[str, Any]:
    return {key: getattr(choice, name) for name, key in KEYS.items()}


def planned_settings(recipe: Recipe, keys: dict[str, Any]) -> dict[str, Any]:
    """The recipe's own, with `keys` in their places. Its RoPE scaling was for another length."""
    settings: dict[str, Any] = {"version": FORMAT_VERSION} | dict.fromkeys(("sp", "pp", "ep", "sharding", "shard_size"))
    settings |= recipe.model_dump(mode="json", exclude_unset=True)
    if keys["pp"] != recipe.pp:
        settings.pop("layer_ranges", None)
    settings["model"].pop("rope_scaling", None)
    if recipe.train.mixed_precision == "auto":  # it was planned as bf16, and may mean fp32 where the recipe runs
        keys = keys | {"train.mixed_precision": "bf16"}
    for key, value in keys.items():
        if key.startswith(_CONFIG):
            settings["model"]["config"] = (settings["model"].get("config") or {}) | {key.removeprefix(_CONFIG): value}
            continue
        section, _, name = key.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[name] = value
    return settings


def how_to_launch(path: Path, cluster: Cluster) -> str:
    """No key of a recipe holds the number of ranks."""
    recipe = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    if cluster.nodes == 1:
        return f"Launch it:\n  seqshard train {recipe} --ranks {cluster.gpus}"
    return (
        "Launch it on each node, with its number as NODE_RANK and the first one's address as MAIN_HOST:\n"
        f'  torchrun --nnodes {cluster.nodes} --nproc-per-node {cluster.gpus_per_node} --node-rank "$NODE_RANK" '
        f'--master-addr "$MAIN_HOST" --master-port 29500 -m seqshard train {recipe}'
    )
