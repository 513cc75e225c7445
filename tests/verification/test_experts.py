"""`seqshard verify` with expert parallelism."""

import pytest
import yaml
from transformers import AutoConfig

import seqshard
from seqshard.patches import experts
from seqshard.recipe.schema import ModelSection
from seqshard.verification import compare, verify
from seqshard.verification.subject import Subject
from seqshard.verification.tiny import shrink
from seqshard.verification.verdict import Verdict
from tests.support.models import tiny_config
from tests.verification.test_command import verify as command


def nothing(patch):
    pass


def experts_averaged_as_dense_weights(patch):
    def too_large(model):
        experts.average_expert_gradients(model)
        for weight in experts.split_weights(model).values():
            weight.grad *= 2

    patch.setattr(compare, "average_expert_gradients", too_large)


def check_with(mesh, fault):
    with pytest.MonkeyPatch.context() as patch:
        fault(patch)
        return compare.compare(mesh, Subject(shrink(tiny_config("qwen3_moe")), ModelSection(name="m"), length=48))


@pytest.mark.slow
@pytest.mark.parametrize(("sp", "dp"), [(1, 2), (2, 2)])
def test_replicas_that_share_out_the_experts_are_exact(ranks, sp, dp):
    verdict, *_ = ranks(sp=sp, dp=dp, ep=2).run(check_with, nothing)
    assert verdict.passed and verdict.ep == 2, str(verdict)


@pytest.mark.slow
def test_experts_gradients_of_the_wrong_scale_are_a_mismatch(ranks):
    verdict, _ = ranks(sp=2, ep=2).run(check_with, experts_averaged_as_dense_weights)
    assert verdict.status == "mismatch" and "--ep 1" in verdict.reason
    for one in (one for one in verdict.comparisons if one.batch != "empty shard"):  # which has no target
        assert ".experts." in one.parameter and one.gradient_error == pytest.approx(1, rel=1e-3), str(verdict)


@pytest.mark.slow
def test_an_moe_model_is_checked_with_ep_unasked(tmp_path):
    AutoConfig.for_model("mixtral").save_pretrained(tmp_path)
    status, output = command(tmp_path, "--tiny")
    assert status == 0 and "at sp=2, ep=2" in output and "experts were split over 2 ranks" in output, output


@pytest.fixture
def meshes(monkeypatch):
    """The sizes for which ranks would be started. They find every model exact, but refuse ep=4."""
    asked = []

    def outcome(ranks, subject):
        asked.append((ranks.count, ranks.sp, ranks.ep))
        assert verify.expert_counts(subject.config).pop() % ranks.ep == 0
        return Verdict("refused", "A cause.") if ranks.ep == 4 else Verdict("exact")

    monkeypatch.setattr(verify.Ranks, "compare", outcome)
    return asked


@pytest.mark.parametrize(
    ("arguments", "expected", "status", "words"),
    [
        ("{} --sp 6", [(6, 6, 6)], 0, "at sp=6, ep=6"),
        ("{} --sp 7", [(7, 7, 1)], 0, "To check expert parallelism too, pass --ep"),
        ("{} --sp 8", [(8, 8, 4), (8, 8, 1)], 0, "But ep=4 is refused. A cause."),
        ("{} --ep 4", [(4, 2, 4)], 1, "Refused: A cause."),
        ("{} --ep 1", [(2, 2, 1)], 0, "at sp=2:"),
        ("{} --ep 8", [], 1, "ep=8 does not divide the model's 60 experts"),
        ("{}/recipe.yaml", [(3, 1, 3)], 0, "at sp=1, ep=3"),
        ("{}/recipe.yaml --ep 2", [(2, 1, 2)], 0, "at sp=1, ep=2"),
    ],
)
def test_ep_is_the_options_or_the_recipes_or_the_most_that_fits(tmp_path, meshes, arguments, expected, status, words):
    tiny_config("qwen2_moe", num_experts=60).save_pretrained(tmp_path)
    recipe = {"sp": 1, "ep": 3, "output_dir": "out", "model": {"name": str(tmp_path)}, "data": {"train": "a"}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    found, output = command(*arguments.format(tmp_path).split(), "--tiny")
    assert (found, meshes) == (status, expected) and words in output, output


def test_ep_is_refused_for_a_dense_model():
    verdict = seqshard.verify(tiny_config("llama"), ep=2)
    assert verdict.status == "refused" and "no routed experts" in verdict.reason


@pytest.mark.parametrize("ep", [0, 2.0, True])
def test_ep_must_be_a_count(ep):
    with pytest.raises(ValueError, match="ep must be a whole number"):
        seqshard.verify(tiny_config("mixtral"), ep=ep)
