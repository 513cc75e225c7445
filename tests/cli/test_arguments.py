"""typer and click in the installed versions read the commands. Several pairs that pip accepts do not."""

import pytest
from typer.testing import CliRunner

from seqshard.cli.main import app


@pytest.mark.parametrize("command", ["train", "inspect", "verify", "plan"])
def test_a_command_shows_its_help_and_names_a_missing_argument(command):
    shown, bare = (CliRunner().invoke(app, [command, *more]) for more in (["--help"], []))
    assert shown.exit_code == 0 and "Usage" in shown.output
    assert bare.exit_code == 2 and "Missing argument" in bare.output
