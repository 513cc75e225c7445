"""On a GPU, nothing that loads a local model sends a request to the Hub."""

import pytest

from tests.data.files.hub_stand_in import environment_for, serve
from tests.support.commands import run_python
from tests.support.recipes import save_tiny
from tests.support.simulated_cuda import Machine

pytestmark = pytest.mark.slow


def requests_of(function, folder):
    save_tiny(folder, "qwen3")
    source = f"""
        from pathlib import Path
        from tests.cuda import local_loads
        local_loads.{function}(Path({str(folder)!r}))
    """
    with serve(folder / "model", requests := []) as endpoint:
        run_python(source, **environment_for(endpoint, folder), **Machine(devices=1).environment())
    return requests


def test_recipes_commands_and_a_script_that_loads_the_stock_way_send_none(tmp_path):
    assert requests_of("load_in_every_way", tmp_path) == []


def test_unparallelize_survives_hub_kernels_that_cannot_be_fetched(tmp_path):
    requests_of("give_back_stock_model", tmp_path)
