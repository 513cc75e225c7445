"""`scripts/benchmark.py` as a user runs it, at sizes that say nothing of speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "benchmark.py"
HEAD = "--tokens 32 --hidden 16 --vocabulary 64 --rounds 1"
SHAPE = "--layers 2 --hidden 24 --heads 3 --kv-heads 1 --head-size 8 --mlp 32 --vocabulary 64 --rounds 1"
LLAMA = f"{SHAPE} --tokens 64"
NARROW = "--layers 1 --hidden 32 --head-size 8 --mlp 32 --vocabulary 64"
GROUP = "--prompt-tokens 32 --new-tokens 4 --samples 4"
# Its values are right, and its gradient for the weight is 1% too large.
WRONG_TRL = """
class ChunkedLogProbFunction:
    def apply(hidden, weight, bias, targets, *rest):
        log_probs = (hidden @ (weight + 0.01 * (weight - weight.detach())).T).log_softmax(1)
        return log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)
"""


def benchmark(folder, arguments, **variables):
    """The ended process, and the cases' records."""
    output = folder / "figures.json"
    command = [sys.executable, SCRIPT, *arguments.split(), "--cpu", "--output", output]
    run = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    return run, json.loads(output.read_text())["cases"] if output.exists() else {}


@pytest.mark.slow
@pytest.mark.extras
def test_two_ranks_agree_with_stock_and_give_targets_figures_and_a_plot(tmp_path):
    sizes = f"{LLAMA} --lengths 32 64 --tile-tokens 8"
    run, cases = benchmark(tmp_path, f"uneven lengths {sizes} --against liger --plot lengths.svg")

    assert run.returncode == 0, run.stderr
    assert {(case["status"], case["machine"]["ranks"]) for case in cases.values()} == {("passed", 2)}
    rows = cases["uneven"]["tables"]["Over a perfect split"]
    assert rows["stock"]["saved"] == rows["stock"]["time"]["median"] == 2
    assert 0.5 < rows["seqshard"]["saved"] < 1.5
    assert 0 < rows["seqshard"]["worst gradient"] < 5e-5
    targets = cases["uneven"]["targets"]
    assert [(one["limit"], one["as_targeted"]) for one in targets] == [(1, False), (0.85, False), (1.1, False)]
    assert run.stdout.count("Target: ") == 3
    short, long = (rows["seqshard, tiled"]["MiB"] for rows in cases["lengths"]["tables"].values())
    assert 0 < short < long
    assert "seqshard, tiled" in (tmp_path / "lengths.svg").read_text()


@pytest.mark.slow
def test_a_peer_that_disagrees_fails_the_command_and_one_that_raises_is_listed(tmp_path):
    files = {
        "trl/__init__.py": "",
        "trl/kernels.py": WRONG_TRL,
        "trl/trainer/utils.py": "_CHUNKED_LOGPROB_CHUNK_SIZE = 1",
        "liger_kernel/__init__.py": "raise RuntimeError('a broken install')",
    }
    for name, text in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    run, cases = benchmark(tmp_path, f"objective {HEAD}", PYTHONPATH=paths)

    assert run.returncode == 1
    (failure,) = cases["objective"]["failures"]
    assert failure.startswith("TRL disagrees")
    assert "worst gradient by 1.0e-02" in failure
    assert "a broken install" in cases["objective"]["unmeasured"]["Liger, chunked torch path"]
    assert "| Liger, chunked torch path | not measured" in run.stdout
    assert {"seqshard", "stock"} < cases["objective"]["tables"]["PPO"].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "against", ["none", pytest.param("deepspeed", marks=[pytest.mark.extras, pytest.mark.exhaustive])]
)
def test_a_loopback_of_their_own_counts_the_ranks_bytes_and_slows_them(tmp_path, against):
    sizes = f"{NARROW} --heads 32 --tokens 1024 --rounds 1 --ranks 2"
    run, cases = benchmark(tmp_path, f"traffic throttled --batches packed gqa {sizes} --against {against}")

    assert run.returncode == 0, run.stdout + run.stderr
    packed, long = cases["traffic"]["tables"].values()
    for rows, limit in ((packed, 0.15), (long, 0.35)):
        assert 1 < rows["seqshard, all_to_all"]["bytes / Ulysses'"] < 1.05
        assert rows["seqshard"]["bytes / Ulysses'"] < limit
        assert 1 <= rows["seqshard"]["attention FLOPs"] < 1.1
    (rows,) = cases["throttled"]["tables"].values()
    # A busy machine only adds to it. The link lets its first 256 KiB through at once.
    assert rows["Ulysses' bytes alone"]["over the link's time"]["median"] > 0.7
    if against == "deepspeed":
        assert 1 < long["DeepSpeed"]["bytes / Ulysses'"] < 1.05
        assert "DeepSpeed" not in packed.keys() | rows.keys()
        assert "packed documents see each other" in cases["throttled"]["unmeasured"]["DeepSpeed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "against"),
    [(2, "none"), pytest.param(4, "transformers", marks=[pytest.mark.exhaustive, pytest.mark.recent])],
)
def test_expert_parallelism_sends_tokens_where_fsdp2_alone_sends_weights(tmp_path, ranks, against):
    sizes = "--layers 1 --hidden 64 --head-size 8 --mlp 128 --experts 16 --vocabulary 64 --tokens 32 --rounds 1"
    run, cases = benchmark(tmp_path, f"experts {sizes} --ranks {ranks} --against {against}")

    assert run.returncode == 0, run.stdout + run.stderr
    (rows,) = cases["experts"]["tables"].values()
    alone, split = rows["seqshard, FSDP2 alone"], rows[f"seqshard, ep={ranks}"]
    # Two all-gathers and a reduce-scatter of the experts, in fp32. The other weights are 5% as many.
    least = 3 * (16 * 3 * 64 * 128 * 4) * (ranks - 1) / ranks / 2**20
    assert least < alone["MiB in collectives"] < 1.1 * least
    assert 1.3 < alone["MiB on the wire"] / alone["MiB in collectives"] < 1.4
    assert split["in collectives"] < 0.1 and split["on the wire"] < 0.1 and split["peak"] < 1
    assert [target["verdict"] for target in cases["experts"]["targets"]] == ["met", "met"]
    if against == "transformers":
        assert split["in collectives"] < rows["transformers, ep=4"]["in collectives"]


@pytest.mark.parametrize(("tool", "message"), [("unshare", "gives no network namespace"), ("tc", "cannot throttle")])
def test_a_machine_that_cannot_throttle_a_loopback_of_its_own_is_refused_with_the_cause(tmp_path, tool, message):
    (path := tmp_path / tool).write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1")
    path.chmod(0o755)

    run, cases = benchmark(tmp_path, "throttled", PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    assert (run.returncode, cases) == (2, {})
    assert message in run.stderr
    assert "Operation not permitted" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("heads", "no case called heads"),
        ("head --layers 2", "No chosen case has --layers"),
        ("head --ranks 2", "--ranks would be ignored"),
        ("step --against trl", "--against has no trl"),
        ("rollout --samples 3", "--samples must be a multiple of 2"),
        ("experts --experts 6", "--experts must be a multiple of 4"),
        ("dpo --new-tokens 1", "Raise --new-tokens to 2"),
        ("traffic --ranks 3 --tokens 96", "Give an even --ranks"),
        ("head --plot lengths.gif", "cannot tell the format"),
    ],
)
def test_what_would_be_ignored_or_could_not_run_is_refused_before_any_case(tmp_path, arguments, message):
    run, cases = benchmark(tmp_path, arguments)

    assert (run.returncode, cases) == (2, {})
    assert message in run.stderr


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(f"head objective {HEAD}", marks=pytest.mark.exhaustive),
        pytest.param(f"distill {HEAD} --divergences forward reverse jsd", marks=pytest.mark.exhaustive),
        pytest.param("attention planning --lengths 8 32 --tokens 64 --sp 4 --rounds 1", marks=pytest.mark.exhaustive),
        pytest.param(
            f"packed overhead scaling step memory longest {LLAMA} --heads 4 --kv-heads 2 "
            "--lengths 32 64 --tile-tokens 8",
            marks=pytest.mark.exhaustive,
        ),
        f"checks prefixes unshared {LLAMA} {GROUP} --documents 2",
        pytest.param("tree --tokens 512 --documents 16 --sp 2 --rounds 1", marks=pytest.mark.exhaustive),
        pytest.param(
            f"paths trace {SHAPE} --turns 3 --prompt-tokens 16 --new-tokens 4 --sp 2", marks=pytest.mark.exhaustive
        ),
        pytest.param(f"grpo dpo rollout-memory {SHAPE} {GROUP}", marks=pytest.mark.exhaustive),
        pytest.param(
            f"decode {SHAPE} --prompts 2 --samples 3 --prompt-tokens 8 --new-tokens 8 --stop-every 4 --slots 2",
            marks=[pytest.mark.exhaustive, pytest.mark.recent],
        ),
        pytest.param(
            "delta-net stages --tokens 32 --hidden 256 --micro-batches 2 --rounds 1", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "hybrids --tokens 128 --index-topk 16 --rounds 1", marks=[pytest.mark.exhaustive, pytest.mark.recent]
        ),
        pytest.param(
            "deepseek-v4 vision --lengths 1024 --encoders qwen3_vl gemma3 --images 2 --pixels 56 --rounds 1",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "preparation long-chat packing rollout --chat-rounds 8 16 --templates qwen3 "
            "--chats 20 --samples 8 --prompt-tokens 8 --new-tokens 2 --rounds 1 "
            "--against stock split cached",
            marks=[pytest.mark.hub, pytest.mark.exhaustive],
        ),
        pytest.param("long-text --megabytes 2 --texts cjk", marks=[pytest.mark.hub, pytest.mark.exhaustive]),
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_every_other_case_passes_with_all_peers_that_need_no_gpu(tmp_path, arguments):
    run, cases = benchmark(tmp_path, arguments)

    assert run.returncode == 0, run.stdout + run.stderr
    assert cases.keys() == set(arguments.partition(" --")[0].split())
    assert all(case["tables"] for case in cases.values())
    assert {reason for case in cases.values() for reason in case["unmeasured"].values()} <= {"Its kernels need a GPU."}
    if "prefixes" in cases:
        (rows,) = cases["prefixes"]["tables"].values()
        shared, unshared = rows.values()
        assert (shared["over the distinct"], unshared["tokens computed"]) == (1, 4 * (32 + 4))
