"""Expert parallelism on CUDA."""

from unittest.mock import patch

import pytest

from tests.support.experts import EXPERTS, tiny_moe
from tests.support.launchers import launched
from tests.support.stages import staged_trainer

pytestmark = pytest.mark.slow


def experts_moved(mesh, model, folder):
    experts, move, moved = model.model.layers[0].mlp.experts, type(model).to, []

    def noted(*args, **kwargs):
        result = move(*args, **kwargs)
        moved.append((experts.down_proj.device.type, len(experts.down_proj)))
        return result

    with patch.object(type(model), "to", noted), launched({}):
        staged_trainer(mesh, model, folder)
    return moved


def test_only_a_ranks_own_experts_go_to_its_device(cuda_ranks, tmp_path):
    assert cuda_ranks(sp=2, ep=2).run(experts_moved, tiny_moe(), tmp_path) == [[("cuda", EXPERTS // 2)]] * 2
