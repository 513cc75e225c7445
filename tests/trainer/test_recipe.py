import random
import re
from pathlib import Path

import pytest

from seqshard.trainer.recipe import RecipeError, load_recipe, recipe_keys
from tests.support.commands import ROOT

MINIMAL = "output_dir: out\nmodel: {name: m}\ndata: {train: t.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_text(text, encoding)
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_recipes_load(path):
    assert (ROOT / load_recipe(path).data.train).is_file()


def test_the_manual_lists_exactly_the_keys():
    manual = (ROOT / "docs/recipes.md").read_text().partition("## Keys")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([\w.]+)`", manual, re.MULTILINE) == recipe_keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_people_write_them(load, encoding):
    recipe = load(MINIMAL.replace("\n", "\r\n") + "train:\n  learning_rate: 1e-5\n", encoding=encoding)
    assert recipe.train.learning_rate == 1e-5


def test_overrides_take_the_type_of_their_key(load):
    recipe = load(MINIMAL, "sp=4", "output_dir=007", "model.name=a=b", "data.packing=false", "train.max_steps=null")
    assert (recipe.sp, recipe.output_dir, recipe.model.name) == (4, Path("007"), "a=b")
    assert (recipe.data.packing, recipe.train.max_steps) == (False, None)
    assert load(MINIMAL, "train.warmup_steps=0", "data.workers=0") == load(MINIMAL)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (MINIMAL + "train: {learnig_rate: 1}", "", "Did you mean train.learning_rate?"),
        (MINIMAL, "max_steps=3", "Did you mean train.max_steps?"),
        (MINIMAL, "trian.epochs=3", "'trian.epochs' is no recipe key. Did you mean train.epochs?"),
        (MINIMAL, "ep=2", "ep asks for expert parallelism"),
        (MINIMAL + "moe: {expert_parallel_size: 2}", "", "moe.expert_parallel_size asks for expert parallelism"),
        (MINIMAL, "moe.balance_coefficient=-1", "greater than or equal to 0"),
        (MINIMAL, "sp=two", "sp is 'two', but should be a valid integer"),
        (MINIMAL + "sp: yes", "", "sp is True"),
        (MINIMAL, "sp", "Write key=value"),
        (MINIMAL, "model=gpt2", "model is a section. Give it keys, such as model.name"),
        (MINIMAL, "output_dir.x=1", "output_dir is not a section"),
        (MINIMAL, "vision.max_frames=5", "should be a multiple of 2"),
        (MINIMAL, "vision.video_fps=0", "should be greater than 0"),
        (MINIMAL, "data.max_length=1", "greater than or equal to 2"),
        (MINIMAL, "train.eval_steps=2", "Set data.eval"),
        (MINIMAL + "sp: 1\nsp: 2", "", "line 5: sp is given twice"),
        (MINIMAL + "version: 2", "", "Upgrade seqshard"),
        (MINIMAL + "sp: !!python/object/apply:len [[1]]", "", "line 4"),
        ("output_dir: out\nmodel: {name: m}", "", "data.train is missing"),
        (MINIMAL + "train: {mixed_precision: fp16}", "model.dtype=bfloat16", "Set model.dtype to float32"),
        ("", "", "holds no keys"),
    ],
)
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        load(text, *filter(None, [override]))


def test_a_damaged_recipe_loads_or_gives_a_one_line_error(load):
    rng, text, errors = random.Random(0), (ROOT / "recipes/smollm2-135m.yaml").read_text(), 0
    for _ in range(300):
        at = rng.randrange(len(text))
        try:
            load(text[:at] + rng.choice(["", *':\n\t[{&*!-?"\0é']) + text[at + rng.randint(0, 3) :])
        except RecipeError as error:
            assert len(str(error).splitlines()) == 1
            errors += 1
    assert errors > 100
