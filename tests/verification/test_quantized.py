"""`verify` with `model.quantization`, and with checkpoints that ship quantised."""

import pytest
import torch
import yaml

import seqshard
from seqshard.patches.structure import is_packed
from seqshard.recipe.schema import load_recipe
from seqshard.verification.subject import Subject
from tests.support.cases import exhaustive_except
from tests.support.models import tiny_config
from tests.support.quantized import ship_bitsandbytes, ship_fp8
from tests.support.recipes import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.extras]


def write_recipe(folder, kind):
    model = {"name": f"{folder}/model", "quantization": kind}
    settings = {"sp": 2, "output_dir": "out", "model": model, "data": {"train": "a"}, "lora": {"rank": 4}}
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return path


@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [
            (None, "nf4", False, "linear layers in nf4"),
            (None, "int8", True, "linear layers in int8"),
            ("nf4", None, False, "linear layers in nf4"),
            ("nf4", None, True, "linear layers in nf4"),
            ("int8", "no recipe", False, "dequantised from int8"),
            ("fp8", "no recipe", False, "dequantised from fp8"),
        ],
        ("nf4", None, False, "linear layers in nf4"),
    ),
)
def test_a_quantised_model_is_checked_as_it_trains(tmp_path, case):
    shipped, kind, tiny, title = case
    save_tiny(tmp_path, "llama")
    if shipped:
        ship_fp8(tmp_path / "model") if shipped == "fp8" else ship_bitsandbytes(tmp_path / "model", shipped)
    verdict = seqshard.verify(tmp_path / "model" if kind == "no recipe" else write_recipe(tmp_path, kind), tiny=tiny)
    assert verdict.passed and title in verdict.subject, str(verdict)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_second_try_in_fp64_has_the_rounded_weights(tmp_path, kind):
    recipe, ids = load_recipe(write_recipe(tmp_path, kind)), torch.arange(12, 30)[None]
    subject = Subject(tiny_config("llama"), recipe.model, 48, recipe=recipe, packed=kind)
    narrow, wide = (subject.stock_model(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.float64))
    assert any(map(is_packed, narrow.modules()))
    torch.testing.assert_close(narrow(ids).logits, wide(ids).logits.float())


def test_another_format_is_not_checkable_with_its_weights(tmp_path):
    tiny_config("llama", quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained(tmp_path)
    verdict = seqshard.verify(tmp_path)
    assert verdict.status == "not checkable" and "quantised with gptq" in str(verdict) and "--tiny" in str(verdict)
