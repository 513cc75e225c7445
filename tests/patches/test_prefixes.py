"""Documents that begin alike are computed once, and give what each would give alone."""

import pytest

from tests.support.models import tiny
from tests.support.steps import every_mesh
from tests.support.trees import assert_shared_step_matches_reference, forest, group


@every_mesh
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_forest_matches_each_document_alone(ranks, model_type, sp, dp):
    replicas = [forest(), group(20, [3, 5, 1])][:dp]
    assert_shared_step_matches_reference(ranks(sp, dp), tiny(model_type), *replicas)
