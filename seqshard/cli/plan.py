"""`seqshard plan`: size a run from a model's config, and write it as a recipe."""

import json
import sys
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from seqshard.cli.common import quick_imports, report
from seqshard.errors import RecipeError, UnsupportedModelError
from seqshard.plan.choices import (
    GPUS_PER_NODE,
    KEYS,
    LINK_SPEED,
    NETWORK_SPEED,
    SHARDINGS,
    Cluster,
    PlanError,
    Question,
    read_length,
    read_response_length,
)
from seqshard.plan.writing import check_target, how_to_launch, write_recipe
from seqshard.recipe.schema import Recipe, is_recipe, load_recipe, make_recipe

DOES_NOT_FIT = 1
_OF_MEDIA = ("data.train", "vision")
"""Without one of these keys, a model alone is planned for text."""


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a YAML recipe.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys, as in method=dpo. The plan keeps what they set."),
    ] = None,
    length: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="Of a row, as in 32768 or 32K, or max. By default the recipe's, or max."),
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(help="The rows that begin with one prompt. By default the recipe's, or 1.")
    ] = None,
    response_length: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="The most that follow a shared prompt. By default the recipe's."),
    ] = None,
    media_share: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The most of a row that is images, video or audio, from 0 to 1. By default 1, or 0 for text data "
            "and for a model alone.",
        ),
    ] = None,
    gpus: Annotated[int, typer.Option(help="In all nodes together.")] = 8,
    gpu_memory: Annotated[str, typer.Option(metavar="SIZE", help="Of one GPU, as in 80GB, 80GiB or 80.")] = "80GB",
    gpus_per_node: Annotated[int, typer.Option(help="Those that share a host and its fast links.")] = GPUS_PER_NODE,
    host_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="What a node can offload to. By default, as much as its GPUs have."),
    ] = None,
    reserve: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What to leave free on a GPU. By default, 2GB and 5%.")
    ] = None,
    link_speed: Annotated[
        str, typer.Option(metavar="SPEED", help="What a GPU sends within its node, as in 25GB/s or 25.")
    ] = LINK_SPEED,
    network_speed: Annotated[
        str, typer.Option(metavar="SPEED", help="What a GPU sends to other nodes.")
    ] = NETWORK_SPEED,
    sp: Annotated[int | None, typer.Option(help="Keep to this many ranks for a row.")] = None,
    pp: Annotated[int | None, typer.Option(help="Keep to this many stages.")] = None,
    ep: Annotated[int | None, typer.Option(help="Keep to this many ranks for a layer's experts.")] = None,
    sharding: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Keep to one of {', '.join(SHARDINGS)}.")
    ] = None,
    lora_rank: Annotated[int | None, typer.Option(help="Train a LoRA adapter of this rank.")] = None,
    as_written: Annotated[
        bool, typer.Option("--as-written", help="Keep a recipe's sp, pp, ep, sharding and memory options.")
    ] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan as a new recipe.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Find the cheapest settings that fit a model and a length on your GPUs, from its config alone."""
    options = {"sp": sp, "pp": pp, "ep": ep, "sharding": sharding, "lora.rank": lora_rank}
    options["model.trust_remote_code"] = trust_remote_code or None
    keys = [*(overrides or ()), *(f"{key}={value}" for key, value in options.items() if value is not None)]
    try:
        cluster = Cluster.of(gpus, gpu_memory, gpus_per_node, host_memory, reserve, link_speed, network_speed)
        given = {key.partition("=")[0].lower() for key in keys}
        recipe = _recipe(model, keys, given, as_written, write)
        response = None if response_length is None else read_response_length(response_length)
        tokens = _length(length, recipe, given)
        if response is not None and tokens is not None and response >= tokens:
            raise PlanError(
                f"--response-length is {response:,}, and a row of {tokens:,} also holds a prompt. Lower it."
            )
        if recipe.is_online and (more := _group_keys(group_size, response, given)):
            # The plan has its own length, but the recipe's must hold a response too.
            more += [f"data.max_length={response + 1}"] if response and response >= recipe.data.max_length else []
            recipe = _recipe(model, keys + more, given, as_written, write)
        if media_share is None and not is_recipe(model) and not any(key.startswith(_OF_MEDIA) for key in given):
            media_share = 0
        question = Question(recipe, cluster, _pinned(recipe, given, as_written), group_size, response, media_share)
        if write is not None:
            if recipe.data_method == "sft" and question.groups.size > 1:
                raise PlanError("--write would make an sft recipe, which has no groups. Set method, as in method=grpo.")
            check_target(write)
        status = _answer(question, tokens, write, as_json)
    except (PlanError, RecipeError) as error:
        status = report(str(error))
    except UnsupportedModelError as error:
        status = report(f"This model is refused, so there is no plan. {error}")
    raise typer.Exit(status)


def _recipe(model: str, keys: list[str], given: set[str], as_written: bool, write: Path | None) -> Recipe:
    if is_recipe(model):
        return load_recipe(Path(model), keys if as_written else [*_given_way(given), *keys])
    if as_written:
        raise PlanError(f"--as-written keeps a recipe's settings, but {model!r} is no .yaml file. Leave it out.")
    if write is not None and "data.train" not in given:
        raise PlanError("--write makes a recipe, which needs its data. Add data.train=FILE.")
    settings = {
        "output_dir": f"outputs/{write.stem if write else 'plan'}",
        "model": {"name": model, "dtype": "bfloat16"},
        "data": {"train": "never read"},
    }
    return make_recipe(settings, keys, "plan")


def _given_way(given: set[str]) -> list[str]:
    """Resets the keys of a recipe that the plan chooses anew, where they could clash with those that are given."""
    keys = ["ep=1"]
    keys += ["sharding=null"] * bool(given & {"pp", "layer_ranges", "ep"} and "shard_size" not in given)
    keys += ["shard_size=null"] * bool(given & {"pp", "layer_ranges", "ep", "sharding"})
    return keys + ["pp=1", "layer_ranges=null"] * ("sharding" in given and not given & {"pp", "layer_ranges"})


def _group_keys(group_size: int | None, response: int | None, given: set[str]) -> list[str]:
    """In GRPO and PPO the options set the recipe's keys, so that a written recipe is the one that was planned."""
    options = {"--group-size": ("rl.num_samples", group_size), "--response-length": ("rl.max_new_tokens", response)}
    for option, (key, value) in options.items():
        if value is not None and key in given:
            raise PlanError(f"{option} sets {key}, which is given too. Leave one out.")
    return [f"{key}={value}" for key, value in options.values() if value is not None]


def _length(option: str | None, recipe: Recipe, given: set[str]) -> int | None:
    if option is None:
        return recipe.data.max_length if "max_length" in recipe.data.model_fields_set else None
    if "data.max_length" in given:
        raise PlanError("--length and data.max_length both set the length of a row. Leave one out.")
    return read_length(option)


def _pinned(recipe: Recipe, given: set[str], as_written: bool) -> dict[str, Any]:
    """A recipe's accumulation is its batch size, and so is never the plan's to change."""
    kept = {*given, *(KEYS.values() if as_written else ())}
    if "accumulation_steps" in recipe.train.model_fields_set:
        kept.add(KEYS["micro_batches"])
    if any("checkpointing_kwargs" in name for name in recipe.train.arguments or ()):
        kept |= {KEYS["checkpointing"], KEYS["keep_attention"]}  # those need the first, and may rule the second out
    if "layer_ranges" in given:
        kept.add(KEYS["pp"])
    if "shard_size" in given and recipe.shard_size:
        kept.add(KEYS["sharding"])
    # Unset, these two are left to the launcher, and so to the plan.
    kept -= {key for key in ("sharding", "shard_size") if getattr(recipe, key) is None}
    return {name: attrgetter(key)(recipe) for name, key in KEYS.items() if key in kept}


def _answer(question: Question, length: int | None, write: Path | None, as_json: bool) -> int:
    with quick_imports():
        import transformers

        from seqshard.plan.report import as_data, describe
        from seqshard.plan.search import Planner

    transformers.logging.set_verbosity_error()  # its advice on kernels and caches is for this machine
    planner, cluster = Planner(question), question.cluster
    answer = planner.answer(length)
    if as_json:
        print(json.dumps(as_data(answer, planner.meta_model, cluster), indent=2), flush=True)
    else:
        print(describe(answer, planner.meta_model, cluster, question.groups), flush=True)
    if answer.missed is not None or answer.found is None:
        if write is not None:
            report(f"{write} was not written, because the length does not fit.")
        return DOES_NOT_FIT
    if write is not None:
        found = answer.found
        keys = planner.meta_model.context_keys(found.length)
        write_recipe(write, question.recipe, cluster, found.length, found.choice, keys)
        print(f"\nWrote {write}. {how_to_launch(write, cluster)}", file=sys.stderr if as_json else None)
    return 0
