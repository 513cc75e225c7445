"""`scripts/gpu_check.sh`: a rehearsal as a user runs it, and how it treats stages that fail or hang."""

import math
import os
import re
import sys
import zipfile
from importlib import import_module

import psutil
import pytest
from packaging.requirements import Requirement

from tests.support.commands import ROOT, run, run_python

SCRIPTS = ROOT / "scripts"
PATHS = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return lambda name: import_module(f"gpu_check.{name}")


def check(folder, arguments, **variables):
    """The exit status, and the report."""
    command = [SCRIPTS / "gpu_check.sh", *arguments.split(), "--report", "report.md", "--wheels", "none"]
    status = run(*command, cwd=folder, check=False, PYTHON=sys.executable, **variables).returncode
    return status, (folder / "report.md").read_text()


def verdicts(report):
    return dict(re.findall(r"^\| (\w+) \| (passed|failed|timed out|running|not run)", report, re.MULTILINE))


@pytest.mark.slow
def test_training_passes_on_the_simulated_device_after_a_stage_that_fails(tmp_path):
    status, report = check(tmp_path, "tests train --rehearse simulated", PYTEST_ADDOPTS="--misspelt")

    assert verdicts(report) == {"machine": "passed", "tests": "failed", "train": "passed"}, report
    assert status == 1
    assert "unrecognized arguments: --misspelt" in report
    assert "Training on cuda" in report
    assert re.search(r"- seqshard: .*cudnn", report, re.IGNORECASE)
    assert re.search(r"\| Tokens/s .*\| MFU \| Peak GiB \|", report)
    assert "seqshard and stock differ in the first loss by" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "stages"),
    [
        ("cpu", "ranks tests head attention"),  # the test above has `train`
        *(pytest.param(device, "", marks=pytest.mark.exhaustive) for device in ("cpu", "simulated")),
    ],
)
def test_every_stage_passes_in_a_rehearsal(tmp_path, device, stages):
    status, report = check(tmp_path, f"{stages} --rehearse {device}")

    assert status == 0, report
    every = "train ranks tests head attention sparse experts"
    assert list(verdicts(report)) == ["machine", *(stages or every).split()]


@pytest.mark.slow
def test_without_a_gpu_it_refuses_and_names_the_rehearsal(tmp_path):
    status, report = check(tmp_path, "train", CUDA_VISIBLE_DEVICES="")

    assert (status, verdicts(report)) == (2, {"machine": "failed", "train": "not run"})
    assert "finds no GPU" in report
    assert "--rehearse" in report


HANGS = """
import os, time
from pathlib import Path

Path(os.environ["GPU_CHECK_FOLDER"], "figures.md").write_text("A figure from before the hang.")
if not os.fork():  # an orphan in a session of its own
    os.setsid()
    if orphan := os.fork():
        Path(__file__).with_name("orphan").write_text(str(orphan))
        os._exit(0)


def wait_for_ever():
    time.sleep(1000)


wait_for_ever()
"""


@pytest.mark.slow
def test_a_stage_that_hangs_or_fails_stops_neither_the_others_nor_the_report(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    source = f"""
        import sys, time
        from pathlib import Path
        from gpu_check.report import Report
        from gpu_check.runner import Stage, run_stages

        folder = Path({str(tmp_path)!r})
        commands = {{
            "hangs": [sys.executable, folder / "hangs.py"],
            "fails": [sys.executable, "-c", "raise ValueError('the true cause')"],
            "copies": ["cp", folder / "report.md", folder / "earlier.md"],
        }}
        report = Report(folder / "report.md", None, [], dict.fromkeys(commands, ""))
        stages = [Stage(name, "", 1 if name == "hangs" else 20, command) for name, command in commands.items()]
        print(run_stages(stages, folder, time.monotonic() + 80, report), report.not_passed)
    """

    assert run_python(source, PYTHONPATH=PATHS).stdout.endswith("[None, 1, 0] ['hangs', 'fails']\n")

    report = (tmp_path / "report.md").read_text()
    assert verdicts(report) == {"hangs": "timed out", "fails": "failed", "copies": "passed"}
    assert verdicts((tmp_path / "earlier.md").read_text()) == verdicts(report) | {"copies": "running"}
    assert "A figure from before the hang." in report
    assert "in wait_for_ever" in report
    assert "ValueError: the true cause" in report
    assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))


@pytest.mark.slow
def test_gpu_tests_are_counted_and_a_file_that_needs_an_absent_package_is_only_listed(tmp_path):
    bodies = {"passes": "pass", "fails": "assert 1 + 1 == 3", "skips": "pytest.skip('needs two')"}
    cases = "".join(f"@pytest.mark.gpu\ndef test_{name}(): {body}\n" for name, body in bodies.items())
    (tmp_path / "test_cases.py").write_text(f"import pytest\n{cases}def test_unmarked(): assert False\n")
    (tmp_path / "test_absent.py").write_text("import no_such_package")
    (tmp_path / "test_broken.py").write_text("import json.no_such_module")
    command = sys.executable, "-m", "gpu_check.work", "tests", "cpu"

    assert run(*command, cwd=tmp_path, check=False, PYTHONPATH=PATHS, GPU_CHECK_FOLDER=tmp_path).returncode == 1

    figures = (tmp_path / "figures.md").read_text()
    assert figures.startswith("1 passed, 2 failed, 1 skipped.")
    listed = {"1: needs two", "1 import no_such_package", "`test_broken.py`", "`test_cases.py::test_fails`"}
    assert set(re.findall(r"^- (.*)", figures, re.MULTILINE)) == listed
    assert "assert (1 + 1) == 3" in figures


@pytest.mark.parametrize(
    ("step", "key", "factor", "fails"),
    [
        (2, "loss", 1.01, False),
        (0, "loss", 1.01, True),
        (0, "grad_norm", 2, True),
        (1, "loss", 1.05, True),
        (2, "loss", math.nan, True),
    ],
)
def test_runs_that_disagree_fail_their_stage(gpu_check, tmp_path, step, key, factor, fails):
    expected, actual = ([{"loss": loss, "grad_norm": 2.0} for loss in (9.0, 8.0, 7.0)] for _ in range(2))
    actual[step][key] *= factor

    gpu_check("training").check_agreement(work := gpu_check("work").Work(tmp_path, "cpu"), "They", actual, expected)

    assert work.has_failed == fails


def write_wheel(folder, name, version, *needs, tags="py3-none-any"):
    with zipfile.ZipFile(folder / f"{name}-{version}-{tags}.whl", "w") as wheel:
        about = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(about))
        wheel.writestr(f"{name}.py", "")


def test_only_the_wheels_that_the_machine_needs_are_unpacked(gpu_check, tmp_path, monkeypatch):
    wheels = gpu_check("wheels")
    monkeypatch.setattr(wheels, "wanted", lambda: [Requirement("absent"), Requirement("tqdm>=1")])
    write_wheel(tmp_path, "absent", "1", "psutil>=999", "pyarrow>=999", "unasked; extra == 'more'")
    for name in ("psutil", "tqdm", "unasked"):
        write_wheel(tmp_path, name, "999")

    used, unmet = wheels.unpack(tmp_path, tmp_path / "site")

    assert {path.stem for path in (tmp_path / "site").glob("*.py")} == {"absent", "psutil"}
    assert used == "From wheels: absent 1, psutil 999."
    assert "absent needs pyarrow>=999" in unmet
    write_wheel(tmp_path, "psutil", "9999", tags="cp27-cp27m-win32")
    (tmp_path / "psutil-999-py3-none-any.whl").unlink()
    with pytest.raises(ValueError, match="is not for Python"):
        wheels.unpack(tmp_path, tmp_path / "other")
