import re
from pathlib import Path

import pytest

from seqshard.cli.common import report
from seqshard.errors import RecipeError
from seqshard.recipe.schema import load_recipe, recipe_keys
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


def test_case_and_yamls_own_guesses_at_types_change_nothing(load):
    text = "Version: '1'\nOUTPUT_DIR: 2026-01-31\nModel: {Name: 007}\ndata: {train: a, Overlong: Split}\nmoe:\n"
    recipe = load(text + "train: {seed: 010, max_steps: 1_000}", "Train.Schedule=LINEAR", encoding="utf-16-le")
    assert (recipe.output_dir, recipe.model.name, recipe.data.overlong) == (Path("2026-01-31"), "007", "split")
    assert (recipe.train.seed, recipe.train.max_steps, recipe.train.schedule) == (10, 1000, "linear")


def test_yes_and_no_are_switches_only_where_a_key_wants_one(load):
    recipe = load(
        "output_dir: no\nresume: No\noverwrite: on\nmodel: {name: On}\ndata: {train: a, columns: {yes: text}}"
    )
    assert (recipe.output_dir, recipe.model.name, recipe.data.columns) == (Path("no"), "On", {"yes": "text"})
    assert (recipe.resume, recipe.overwrite) == (False, True)


def test_lists_mappings_and_aliases_may_be_in_the_file_or_in_overrides(load):
    recipe = load(MINIMAL.replace("t.jsonl", "&files [a, b], eval: *files, columns: {Q: prompt}"))
    assert (recipe.data.eval, recipe.data.columns) == ((Path("a"), Path("b")), {"Q": "prompt"})
    assert recipe == load(MINIMAL, "data.train=[a, b]", "data.eval=[a,b]", "data.columns=Q:prompt")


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
        (MINIMAL, "train.lr=1", "Did you mean train.learning_rate?"),
        (MINIMAL, "train.colour=1", "'train.colour' is no recipe key. See docs/recipes.md."),
        (MINIMAL, "train.learning-rate=1", "Did you mean train.learning_rate?"),
        (MINIMAL, "lora.r=8", "Did you mean lora.rank?"),
        (MINIMAL, "sequence_len=9", "Did you mean data.max_length?"),
        (MINIMAL, "train.adam_beta2=0.9", "Did you mean train.arguments.adam_beta2?"),
        (MINIMAL, "train.optimizer=adafactor", "set train.arguments.optim"),
        (MINIMAL, "data.train=[{path: a, wieght: 1}]", "Did you mean data.train.0.weight?"),
        (MINIMAL, "model.quantization=nf4", "Set lora.rank"),
        (MINIMAL, "shard_size=2", "only for HSDP"),
        (MINIMAL + "pp: 2", "sharding=FSDP2", "Set it to ddp, or pp to 1"),
        (MINIMAL, "ep_size=2", "ep_size asks for expert parallelism, which is the key ep"),
        (MINIMAL + "sharding: zero3", "ep=2", "ZeRO takes all ranks to hold the same experts"),
        (MINIMAL + "sharding: hsdp\nshard_size: 2", "ep=4", "ep=4 does not divide shard_size=2"),
        (MINIMAL + "moe: {expert_parallel_size: 2}", "", "moe.expert_parallel_size asks for expert parallelism"),
        (MINIMAL, "moe.balance_coefficient=-1", "greater than or equal to 0"),
        (MINIMAL, "sp=two", "sp is 'two', but should be a valid integer"),
        (MINIMAL + "sp: true", "", "sp is True"),
        (MINIMAL + "sp: yes", "", "sp is 'yes'"),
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
        (MINIMAL, "data.streaming=true", "Set train.max_steps"),
        (MINIMAL, "data.buffer_tokens=9", "only for a stream"),
        (MINIMAL, "data.eval_split=test", "Set data.eval"),
        (MINIMAL, "data.columns=a", "should be pairs of names"),
        (MINIMAL, "data.columns=a:text,b:text", "the same name"),
        (MINIMAL.replace("t.jsonl", "[]"), "", "data.train is a list, but should be a path"),
        (MINIMAL + "sp: 1\nSP: 2", "", "'sp' is given twice"),
        (
            MINIMAL + "train:\n\tepochs: 2",
            "",
            r"line 5: found character '\t' that cannot start any token in 'train:\n\tepochs: 2'",
        ),
        (
            MINIMAL + "sp:\xa02\nresume: no",
            "",
            r"line 4: could not find expected ':' in 'data: {train: t.jsonl}\nsp:\xa02'",
        ),
        ("sp:\xa02\n" + MINIMAL, "", r"line 2: mapping values are not allowed here in 'sp:\xa02\noutput_dir: out'"),
        (MINIMAL + "train:\n\xa0 epochs: 2", "", "no-break space"),
        (f"```yaml\n{MINIMAL}```", "", "line 1: found character '`' that cannot start any token in '```yaml'"),
        (MINIMAL.replace("out\n", "''\n"), "", "output_dir is None, but should be a path"),
        (MINIMAL.replace("out\n", "[out]\n"), "", "output_dir is a list, but should be a path"),
        (MINIMAL.replace("out\n", ">\n  out\n"), "", "should have no blank name, line break"),
        (MINIMAL.replace("t.jsonl", '[a, "b\\0"]'), "", "or other control character"),
        (MINIMAL, "data.columns=a:text,a:prompt", "should give each column one new name"),
        (MINIMAL, f"data.max_length={2**63}", "should be less than"),
        (MINIMAL, "sp=" + "9" * 5000, "should be a smaller number"),
        (MINIMAL + "version: true", "", "should be 1"),
        (MINIMAL + "a: &a {a: *a}", "", "with its aliases written out"),
        (
            "a0: &a0 {a: b}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "",
            "aliases",
        ),
        ("a: " + "[" * 100_000, "", "20 levels"),
        ("#" * 2**21, "", "more than 1,048,576 bytes"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        load(text, *filter(None, [override]))


def test_all_bad_keys_are_named_at_once_and_a_misspelt_one_is_not_also_missing(load, capsys):
    text = "outputdir: out\nsp: two\nmodel: {name: m}\ndata: {train: a}\ntrain: {lr: 1, arguments: {seed: 1}}"
    with pytest.raises(RecipeError) as caught:
        load(text)
    report(str(caught.value))
    first, *lines = capsys.readouterr().err.splitlines()
    assert first.endswith("has 4 mistakes:")
    keys = {"outputdir", "sp", "train.lr", "train.arguments.seed"}
    assert {line.split()[1].strip("'") for line in lines} == keys


@pytest.mark.parametrize(
    ("given", "texts"),
    [
        ("[PAD]", ["[PAD]"]),
        ("<a>", ["<a>"]),
        ("[<a>]", ["<a>"]),
        ("[<a b>, '[X]', '<,>']", ["<a b>", "[X]", "<,>"]),
        ("[*.mlp.*, model.layers.[0-3].*]", ["*.mlp.*", "model.layers.[0-3].*"]),
    ],
)
def test_tokens_and_patterns_keep_their_brackets_in_an_override(load, given, texts):
    assert load(MINIMAL, f"model.special_tokens={given}").model.special_tokens == texts


def test_an_error_is_short_and_sends_no_control_character_to_the_terminal(load):
    with pytest.raises(RecipeError, match=r"line 5: \\x1b\[2Jx+\[\.\.\.\]x+ is given twice\. Fix") as caught:
        load(MINIMAL + f'"\\e[2J{"x" * 990}": 1\n' * 2)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("seed", ["false", "-1", "4294967296"])
def test_a_seed_is_a_number_of_32_bits(load, seed):
    with pytest.raises(RecipeError, match=r"train\.seed"):
        load(MINIMAL + f"train: {{seed: {seed}}}")
