import pytest

from tests.support.chats import byte_tokenizer, chat
from tests.support.models import tiny

RECIPE = """
sp: 2
output_dir: out
model: {name: model}
data: {train: train.jsonl, eval: train.jsonl, max_length: 128}
train: {optimizer: sgd, learning_rate: 0.2, accumulation_steps: 2, epochs: 2}
"""


@pytest.fixture
def project(tmp_path):
    """A user's folder: a tiny model, a chat file and recipe.yaml."""
    tokenizer = byte_tokenizer()
    tiny(vocab_size=len(tokenizer), pad_token_id=2, bos_token_id=0).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "train.jsonl").write_text("\n".join(chat(f"Count to {n}", "12345678"[:n]) for n in range(1, 9)))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path
