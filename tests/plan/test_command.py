import json
import re
import select
import socket
from pathlib import Path

import pytest
from transformers import AutoConfig

from seqshard.plan.choices import read_length, read_size, read_speed
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.schema import load_recipe
from tests.plan.configs import saved_config
from tests.support.commands import ROOT, run_python
from tests.support.models import tiny_config

GRPO = "method=grpo rl.reward_functions=a:b"


@pytest.fixture
def model(tmp_path):
    """A folder called `model`, with a config and nothing else."""
    tiny_config("llama", max_position_embeddings=512).save_pretrained(tmp_path / "model")


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line


def test_sizes_and_lengths_are_read_as_people_write_them():
    sizes = [read_size("", text) for text in ("80GB", "80", " 80 gb ", "80GiB", "0.5TB", "81,559MiB")]
    assert sizes == [80 * 10**9] * 3 + [80 * 2**30, 500 * 10**9, 81559 * 2**20]
    assert [read_length(text) for text in ("32768", "32,768", "32_768", "32K", "0.5m")] == [32768] * 4 + [2**19]
    assert [read_speed("", text) for text in ("25", "25GB/s", "25 gb", "25000MB/s")] == [25e9] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model --gpu-memory lots", "--gpu-memory is 'lots', which is no size. Write one such as 80GB"),
        ("model --gpu-memory 1,5TB", "which is no size"),
        ("model --gpu-memory nan", "which is no size"),
        ("model --gpu-memory=-80", "which is no size"),
        ("model --gpu-memory 0", "leaves nothing beside the reserve"),
        ("model --host-memory ''", "--host-memory is '', which is no size"),
        ("model --link-speed fast", "--link-speed is 'fast', which is no speed. Write one such as 25GB/s"),
        ("model --link-speed 0", "from 1MB/s to 100TB/s"),
        ("model --link-speed 25000000000", "from 1MB/s to 100TB/s"),
        ("model --network-speed=-1", "--network-speed is '-1', which is no speed"),
        ("model --network-speed 400Gb/s", "counts bits. Divide it by 8"),
        ("model --length 0", "--length is '0'. Give a whole number"),
        ("model --length 10.5", "Give a whole number"),
        ("model --length 17M", "from 2 to 16M"),
        ("model --length 64 data.max_length=32", "both set the length"),
        ("model --group-size 0 --response-length 8", "--group-size is 0. Give a number from 1 to 4,096."),
        ("model --group-size 8", "Add --response-length"),
        ("model --response-length 8", "Add a --group-size of 2 or more"),
        ("model --group-size 8 --response-length 0", "--response-length is 0. Give a number of at least 1."),
        ("model --group-size 8 --response-length 1.5", "--response-length is '1.5'. Give a whole number"),
        ("model --group-size 8 --response-length 1K --length 1K", "a row of 1,024 also holds a prompt"),
        (
            "model --group-size 8 --response-length 8 --write new.yaml data.train=a",
            "an sft recipe, which has no groups",
        ),
        ("model --group-size 8 method=dpo", "with dpo a group is a pair"),
        (f"model --group-size 8 {GRPO} rl.num_samples=4", "--group-size sets rl.num_samples, which is given too"),
        (f"model --group-size 1 {GRPO}", "GRPO compares the responses to one prompt"),
        ("model --gpus 0", "--gpus is 0. Give a number from 1 to 1,024."),
        ("model --gpus 2048", "from 1 to 1,024"),
        ("model --gpus 12", "12 GPUs do not fill nodes of 8"),
        ("model --gpus-per-node 0", "at least 1"),
        ("model --sp 3", "sp=3 does not divide 8 GPUs"),
        ("model --ep 3", "ep=3 does not divide 8 GPUs"),
        ("model --ep 8 --pp 2", "ep=8 times pp=2 does not divide 8 GPUs"),
        ("model --ep 0", "ep is '0'"),
        ("model --ep 2", "LlamaForCausalLM has no fused, routed experts to split"),
        ("model --ep 2 --sharding zero2", "ZeRO takes all ranks to hold the same experts"),
        ("model --ep 4 --sharding hsdp shard_size=2", "ep=4 does not divide shard_size=2"),
        ("model --sp 0", "sp is '0'"),
        ("model --sharding zero4", "sharding is 'zero4', but should be 'ddp', 'fsdp2', 'hsdp'"),
        ("model --sharding hsdp shard_size=3", "shard_size=3 does not divide 8 GPUs"),
        ("model --sharding fsdp2 shard_size=2", "shard_size is only for HSDP"),
        ("model --pp 2 --sharding fsdp2", "at pp > 1 a weight belongs to one stage"),
        ("model --pp 2 model.dtype=float32 train.mixed_precision=fp16", "would scale fp16 on its own"),
        ("model --pp 2 method=grpo rl.reward_functions=a:b", "Set pp to 1"),
        ("model --pp 4", "pp=4 needs at least 4 layers"),
        ("model layer_ranges=0:1", "it stops at 1, but the model has 2 layers"),
        ("model lora.rnak=4", "Did you mean lora.rank?"),
        ("model moe.freeze_experts=true", "has no experts"),
        ("model --as-written", "is no .yaml file"),
        ("model --write new.yaml", "Add data.train=FILE"),
        ("model --write absent/new.yaml data.train=a.jsonl", "Make absent first"),
        ("absent.yaml", "No such file"),
        ("./absent", "'./absent' cannot be loaded"),
    ],
)
def test_bad_input_gets_one_line(plan, model, arguments, message):
    assert_refused(plan(arguments), message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (lambda: AutoConfig.for_model("rwkv", num_hidden_layers=2), "", "This model is refused, so there is no plan."),
        (lambda: AutoConfig.for_model("vit"), "", "cannot build a vit model"),
        (lambda: tiny_config("llama", quantization_config={"quant_method": "gptq"}), "", "quantised with gptq"),
        (lambda: tiny_config("llama"), "--pp 2 model.liger_layers=true", "Turn model.liger_layers off"),
        (lambda: tiny_config("llama"), "--sharding zero2 train.optimizer=muon", "ZeRO flattens the weights"),
        (lambda: tiny_config("llama"), "--sharding zero3 --lora-rank 4 model.quantization=nf4", "ZeRO-3"),
        (lambda: tiny_config("llama"), "train.arguments.optim=grokadamw", "size of grokadamw's state is not known"),
        (lambda: tiny_config("llama"), "train.early_stopping=2 train.arguments.run_name=a", "compares evaluations"),
        (lambda: tiny_config("gpt2"), "--length 129", "--length may be 128 at most"),
        (lambda: tiny_config("llama"), f"{GRPO} --group-size 4096 train.batch_size=8192", "Lower train.batch_size"),
        (
            lambda: tiny_config("gpt2", max_position_embeddings=2**19),
            f"{GRPO} --group-size 64 rl.samples_per_forward=1 --length 1M",
            "--length may be 524,288 at most: the model has learned no more",
        ),
        (lambda: tiny_config("mixtral"), "--ep 8", "Choose an ep among [1, 2]"),
        (lambda: tiny_config("mixtral"), "--ep 2 model.dtype=float32 train.mixed_precision=fp16", "would scale fp16"),
        (lambda: tiny_config("mixtral"), "--ep 2 train.arguments.optim=adafactor", "only some of its experts"),
        (lambda: tiny_config("llama"), "method=grpo rl.reward_models=[judge] rl.replay_routing=true", "has no routers"),
        (lambda: tiny_config("mixtral"), "moe.bias_update_rate=0.001", "has no bias that chooses experts"),
        (lambda: tiny_config("deepseek_v3"), "moe.bias_update_rate=0.001 lora.rank=4", "to modules_to_save"),
        (lambda: tiny_config("opt"), "--length 64 model.tile_tokens=8", "Leave tile_tokens out"),
    ],
)
def test_what_training_refuses_gets_no_plan(plan, tmp_path, config, arguments, message):
    config().save_pretrained(tmp_path / "model")
    assert_refused(plan(f"model {arguments}"), message)


@pytest.mark.slow
def test_the_longest_length_says_when_memory_is_not_what_ends_it(plan, tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path / "model")
    assert "Rows of 128 tokens fit, and the model has learned no more positions." in plan("model --gpus 1").stdout


@pytest.mark.slow
def test_the_report_and_its_json_have_the_same_estimate(plan, model):
    options = "model --length 512 --gpus 2 --sp 2 --sharding ddp --link-speed 1MB/s"
    text = plan(options).stdout
    found = json.loads(plan(f"{options} --json data.train=a --write a.yaml").stdout)["found"]

    assert "an estimate from nominal rates: 400 TFLOP/s, 0.001 GB/s within a node" in text
    assert "That is for one document of 512 tokens" in text
    seconds = found["estimated_seconds"]["total"]
    assert re.search(rf"total +({seconds:.1f} s|{1000 * seconds:.1f} ms)", text)
    assert re.search(rf"with all_to_all +{found['sent']['sp_with_all_to_all']['within'] / 1e6:.1f} MB", text)
    assert found["keys"]["sp"] == load_recipe(Path("a.yaml")).sp == 2


def test_remote_code_does_not_run_unasked(plan, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    (tmp_path / "model/config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )

    assert_refused(plan("model"), "model.trust_remote_code")
    assert not (tmp_path / "ran").exists()


def test_a_file_is_never_replaced(plan, model):
    Path("mine.yaml").write_text("mine")
    assert_refused(plan("model --length 64 --write mine.yaml data.train=a.jsonl"), "mine.yaml exists")
    assert Path("mine.yaml").read_text() == "mine"


@pytest.mark.slow
def test_bad_input_is_answered_before_torch_is_imported():
    source = """
        import sys
        from seqshard.cli.main import app
        status = app(["plan", "model", "--gpu-memory", "lots"], standalone_mode=False)
        assert status == 2 and "torch" not in sys.modules
    """
    run_python(source)


def test_a_plan_does_not_contact_the_vllm_server(plan, model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        keys = f"model.name=model vllm.url=http://127.0.0.1:{server.getsockname()[1]} vllm.timeout=1"
        assert plan(f"'{ROOT}/recipes/smollm2-135m-grpo-vllm.yaml' {keys} --length 512 --gpus 2").exit_code == 0
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["smollm2-135m", "smollm2-135m-dpo", "smollm2-135m-reward", "smollm2-135m-grpo", "smollm2-135m-ppo"]
)
def test_a_written_recipe_keeps_all_that_the_plan_does_not_choose(plan, model, recipe):
    path = ROOT / f"recipes/{recipe}.yaml"
    result = plan(f"'{path}' model.name=model --length 512 --gpus 16 --sp 4 --sharding zero2 --write 'my plan.yaml'")

    assert result.exit_code == 0, result.stderr
    chosen = {"sp": True, "sharding": True, "data": {"max_length"}, "model": {"name", "activation_checkpointing"}}
    chosen["train"] = {"mixed_precision"}
    written = load_recipe(Path("my plan.yaml"))
    assert written.model_dump(exclude=chosen) == load_recipe(path).model_dump(exclude=chosen)
    assert (written.sp, written.sharding, written.data.max_length) == (4, "zero2", 512)
    assert written.train.mixed_precision == "bf16"
    assert "torchrun --nnodes 2 --nproc-per-node 8 " in result.stdout
    assert result.stdout.endswith(" -m seqshard train 'my plan.yaml'\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("--group-size 8 --response-length 32", "computes 736 of its 4,096 tokens, as 8 rows share a prompt of 480."),
        ("method=dpo", "Every token is counted. To count a pair's prompt once"),
        (f"{GRPO} model.share_prefixes=false", "Every token is computed, as model.share_prefixes is false."),
        ("--group-size 64 --response-length 2", "rows of 18 tokens, whose prompts are too short"),
    ],
)
def test_a_plan_says_what_it_takes_to_be_shared(plan, model, arguments, line):
    assert line in plan(f"model --length 512 --gpus 1 {arguments}").stdout


@pytest.mark.slow
def test_a_written_grpo_recipe_has_the_groups_that_were_planned(plan, model):
    result = plan(f"model --length 512 --gpus 1 {GRPO} --group-size 4 --response-length 12 data.train=a --write a.yaml")

    assert "computes 548 of its 2,048 tokens" in result.stdout
    assert (load_recipe(Path("a.yaml")).rl.num_samples, load_recipe(Path("a.yaml")).rl.max_new_tokens) == (4, 12)


@pytest.mark.slow
def test_a_response_may_be_longer_than_a_recipes_default_row(plan, model):
    plan(f"model --length 8K --gpus 1 {GRPO} --response-length 4K data.train=a --write a.yaml")
    recipe = load_recipe(Path("a.yaml"))
    assert (recipe.data.max_length, recipe.rl.max_new_tokens) == (8192, 4096)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rope", "arguments", "scaling", "overrides"),
    [
        (None, "--length 512", "yarn", None),
        (None, "--length 512 model.rope_scaling=linear", "linear", None),
        (None, "--length 128 model.rope_scaling=linear", None, None),
        (None, "--length 512 model.config.max_position_embeddings=512", None, {"max_position_embeddings": "512"}),
        (
            LLAMA3 | {"factor": 2.0, "original_max_position_embeddings": 64},
            "--length 512",
            None,
            {"max_position_embeddings": "512", "rope_parameters.factor": "8.0"},
        ),
    ],
)
def test_a_written_recipe_extends_the_context_if_the_length_needs_it(plan, rope, arguments, scaling, overrides):
    tiny_config("llama", rope_parameters=rope).save_pretrained("model")
    result = plan(f"model {arguments} --gpus 1 data.train=a.jsonl --write new.yaml")

    assert result.exit_code == 0, result.stderr
    recipe = load_recipe(Path("new.yaml"))
    assert (recipe.model.rope_scaling, recipe.model.config) == (scaling, overrides)
    assert load_pretrained(AutoConfig, recipe).max_position_embeddings == recipe.data.max_length
    assert ("documents of this length need model." in result.stdout) == bool(scaling or rope)


@pytest.mark.slow
def test_a_length_that_does_not_fit_is_answered_with_one_that_does(plan, tmp_path):
    saved_config("llama-8b", tmp_path)
    options = "llama-8b --gpus 2 --sp 2 --pp 1 --sharding fsdp2 train.optimizer=sgd data.train=a.jsonl --write new.yaml"
    options += " model.tile_tokens=null model.keep_attention=false"  # which spares dry runs
    result = plan(f"{options} --length 1M")

    assert result.exit_code == 1 and "Rows of 1,048,576 tokens do not fit" in result.stdout
    assert not Path("new.yaml").exists()
    longest = re.search(r"The longest rows that fit have ([0-9,]+) tokens", result.stdout)[1]
    assert plan(f"{options} --length {longest}").exit_code == 0


@pytest.mark.slow
def test_weights_that_fit_nowhere_are_said_to(plan, tmp_path):
    saved_config("llama-8b", tmp_path)
    result = plan("llama-8b --gpus 1 --gpu-memory 24GB --host-memory 0")

    assert result.exit_code == 1 and "No length fits" in result.stdout
    # 8,030,261,248 weights at 2, 2 and 12 bytes.
    assert re.search(r"weights +16.1 GB\n +gradients +16.1 GB\n +optimizer +96.4 GB", result.stdout)
