"""Several machines, played by launchers on loopback, and the Slurm script with stand-ins for Slurm's commands."""

import os
import signal
import sys
from itertools import takewhile
from pathlib import Path

import pytest

import seqshard
from tests.cli.test_train import weight_changes
from tests.support.commands import ROOT, free_port
from tests.support.processes import Run, seqshard_command
from tests.support.reference import assert_same_gradients

pytestmark = pytest.mark.slow

CONFIG = ROOT / "recipes/accelerate/nodes.yaml"
KEYS = "recipe.yaml", "train.mixed_precision=none", "data.eval=null"


def machines(*keys):
    launch = sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIG, "--num_processes", 2
    address = "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
    return [(*launch, *address, "--machine_rank", rank, "-m", "seqshard", "train", *KEYS, *keys) for rank in (0, 1)]


def assert_as_on_one_machine(project, *keys):
    with Run.forked(project, seqshard_command, "train", *KEYS, *keys, "output_dir=one") as run:
        assert run.end() == [0, 0] and not run.messages
    assert_same_gradients(weight_changes(project, "out"), weight_changes(project, "one"))


def test_two_machines_train_the_model_of_one_and_are_warned_once(project):
    with Run.commands(project, *machines("train.save_steps=1")) as run:
        assert run.end() == [0, 0], run.stderr
    assert "dp=1, sp=2, with FSDP2" in run.stdout
    assert run.stdout.splitlines().count("Saved out/checkpoint-1") == 1  # slurm.sh's sign of progress
    (warning,) = run.messages
    assert warning.startswith("The SP group of ranks 0 to 1 spans 2 machines")
    assert_as_on_one_machine(project)


def test_a_rank_that_dies_ends_the_other_machine_too(project):
    with Run.commands(project, *machines("train.max_steps=100000", "train.save_steps=5")) as run:
        run.wait_for("out/checkpoint-5")
        run.rank(1).kill()
        assert run.end(15) == [1, 1]
    assert "The run can resume from" in run.messages[1]


def meshes_on_two_machines():
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // 2)
    nodes = [seqshard.init_mesh(sp=sp).sp_nodes for sp in (1, 2, 4, 4)]
    assert nodes == [(), (0, 0), (0, 0, 2, 2), (0, 0, 2, 2)]


def test_only_a_group_that_spans_machines_is_warned_of(tmp_path):
    with Run.forked(tmp_path, meshes_on_two_machines, ranks=4) as run:
        assert not any(run.end())
    (warning,) = run.messages
    assert "ranks 0 to 3 spans 2 machines" in warning and warning.endswith("divides a machine's ranks (2).")


SLURM = {
    "srun": """
        shift
        for node in 0 1; do SLURM_NODEID=$node "$@" & echo $! >> tasks; done
        status=0; for task in $(cat tasks); do wait $task || status=$?; done
        rm tasks; exit $status""",
    "scancel": '[ "$*" = "--signal=TERM 7" ] && kill -TERM $(cat tasks)',
    "scontrol": 'if [ "$1" = show ]; then printf "127.0.0.1\\nsecond\\n"; else echo "$*" >> asked; fi',
}
# It takes a while to save, which the script must wait for.
ACCELERATE = """
    echo "$*" > "launched-$SLURM_NODEID"
    trap 'sleep 0.3; echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > "saved-$SLURM_NODEID"; cat said-last; exit 143' TERM
    cat said 2> /dev/null
    touch "ready-$SLURM_NODEID"
    while [ ! -s end ]; do sleep 0.05; done
    exit "$(cat end)"
"""


def submit(folder, *arguments, programs=SLURM, **environment):
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in programs.items():
        (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": 2, "SLURM_GPUS_ON_NODE": 8}
    path = os.pathsep.join(map(str, (folder / "bin", Path(sys.executable).parent, os.environ["PATH"])))
    return Run.commands(folder, (ROOT / "recipes/slurm.sh", *arguments), PATH=path, **job, **environment)


@pytest.mark.parametrize("status", [0, 2, 143])
def test_the_slurm_script_requeues_a_job_only_when_its_time_is_up(tmp_path, status):
    (tmp_path / ("said-last" if status == 143 else "said")).write_text("Saved out/checkpoint-3\n")
    with submit(tmp_path, "my recipe.yaml", "sp=8", programs={**SLURM, "accelerate": ACCELERATE}) as run:
        run.wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        if status == 143:
            run.processes[0].send_signal(signal.SIGUSR1)
        else:
            (tmp_path / "end").write_text(str(status))
        assert run.end(15) == [status], run.stderr
    for node in (0, 1):
        assert (tmp_path / f"launched-{node}").read_text().strip() == (
            f"launch --machine_rank {node} --config_file recipes/accelerate/nodes.yaml --num_machines 2 "
            "--num_processes 16 --main_process_ip 127.0.0.1 --main_process_port 20007 "
            "--deepspeed_multinode_launcher standard -m seqshard train my recipe.yaml sp=8"
        )
    files = {path.name: path.read_text() for path in (*tmp_path.glob("saved-*"), *tmp_path.glob("asked"))}
    assert files == ({"saved-0": "540\n", "saved-1": "540\n", "asked": "requeue 7\n"} if status == 143 else {})


@pytest.mark.parametrize(("keys", "config"), [((), "ddp"), (("sharding=null",), "nodes")])
def test_the_slurm_script_leaves_the_sharding_to_a_recipe_that_names_one(tmp_path, keys, config):
    (tmp_path / "a.yaml").write_text("sharding: zero3\nsp: 8")
    (tmp_path / "end").write_text("0")
    with submit(tmp_path, "a.yaml", *keys, programs={**SLURM, "accelerate": ACCELERATE}) as run:
        assert run.end(15) == [0], run.stderr
    assert f"--config_file recipes/accelerate/{config}.yaml" in (tmp_path / "launched-0").read_text()


def out_of_time(folder, said):
    """A job that has started again, and whose last step outlasts the time that is left."""
    (folder / "said").write_text(said)
    programs = {**SLURM, "accelerate": ACCELERATE}
    with submit(folder, "a.yaml", "resume=false", programs=programs, SLURM_RESTART_COUNT=1) as run:
        run.wait_until(lambda: len(list(folder.glob("ready-*"))) == 2)
        run.processes[0].send_signal(signal.SIGUSR1)
        assert run.end(15) == [143], run.stderr
    return run


def test_a_job_that_starts_again_resumes_and_is_not_requeued_once_its_model_is_saved(tmp_path):
    run = out_of_time(tmp_path, "Saved out/checkpoint-3\nCheckpoint: out\n")
    assert (tmp_path / "launched-0").read_text().endswith("a.yaml resume=false resume=true\n")
    assert "Checkpoint: out" in run.stdout and not (tmp_path / "asked").exists()


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_job_is_requeued_only_with_a_newer_checkpoint_than_it_started_from(tmp_path, has_saved):
    run = out_of_time(tmp_path, "Resuming from out/checkpoint-2\n" + "Saved out/checkpoint-3\n" * has_saved)
    assert (tmp_path / "asked").exists() == has_saved
    assert ("has saved no checkpoint" in run.stderr) != has_saved


def test_the_slurm_script_asks_for_all_of_a_machines_memory():
    """sbatch reads its options only up to the first command."""
    header = takewhile(lambda line: line.startswith("#"), (ROOT / "recipes/slurm.sh").read_text().splitlines())
    assert "#SBATCH --mem=0" in header


@pytest.mark.parametrize(
    "config", [CONFIG, pytest.param(CONFIG.with_name("zero3.yaml"), marks=[pytest.mark.extras, pytest.mark.exhaustive])]
)
def test_a_requeued_job_ends_as_an_unbroken_run(project, config):
    keys = "train.max_steps=40", "train.save_steps=0", "train.learning_rate=0.01"
    options = {"ACCELERATE_CONFIG": config, "RANKS_PER_NODE": 1}
    with submit(project, *KEYS, *keys, MASTER_PORT=free_port(), **options) as run:
        run.wait_until(lambda: "| loss " in run.stdout or run.statuses != [None])
        run.processes[0].send_signal(signal.SIGUSR1)
        assert run.end(15) == [143], run.stderr
    assert (project / "asked").read_text() == "requeue 7\n"
    with submit(
        project, *KEYS, *keys, "resume=false", MASTER_PORT=free_port(), SLURM_RESTART_COUNT=1, **options
    ) as run:
        assert run.end() == [0] and "Resuming from" in run.stdout
    assert_as_on_one_machine(project, *keys)
