"""The manual's examples."""

import re
from contextlib import chdir
from pathlib import Path

from tests.rollout.common import parallel
from tests.support.models import tiny

MANUAL = Path(__file__).parents[2] / "docs" / "rollouts.md"


def _run_example(mesh, model, code, folder):
    names = {"model": parallel(mesh, model)}
    with chdir(folder):
        exec(code, names)
    return [len(group) for group in names["groups"]]


def test_the_examples_run(ranks, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    assert [ranks().run(_run_example, tiny(), code, tmp_path)[0] for code in examples] == [[4, 4], [1]]
