import shlex

import pytest
import transformers
from typer.testing import CliRunner

from seqshard.cli.main import app


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs `seqshard plan` in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    yield lambda arguments: CliRunner().invoke(app, ["plan", *shlex.split(arguments)], catch_exceptions=False)
    transformers.logging.set_verbosity(verbosity)
