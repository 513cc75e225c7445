"""GRPO teaches a tiny model to call a tool and to use its result."""

import random
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import seqshard
from tests.support.agents import END, TEMPLATE, call_text
from tests.support.chats import byte_tokenizer
from tests.support.methods import steps_of
from tests.support.training import make_trainer

DIGITS = "0123"
PIECES = ["<tool_call>", '{"name": "', "peek", '", "arguments": {}}', "</tool_call>"]


class Vault:
    """Each episode has a new secret, so nothing but the tool's result can tell it."""

    draws = random.Random()

    def reset(self):
        self.secret = self.draws.choice(DIGITS)

    def peek(self) -> str:
        """Tells the secret."""
        return self.secret


def right(completions, environments):
    return [float(said[-1]["content"] == vault.secret) for said, vault in zip(completions, environments, strict=True)]


def warmed_up(tokenizer):
    """Random weights would never write a call. So SFT gives a policy that mostly fails: it calls in a quarter of its
    episodes, and even then gives the right answer in only 40%.
    """
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=END, initializer_range=0.1, **sizes)
    model, prompt = AutoModelForCausalLM.from_config(config), "peek.<|start|>u?<|end|><|start|>a"
    asks = f"{prompt}{call_text('peek')}<|end|><|start|>t"
    # Each of these stands for its share of all demonstrations.
    shares = {f"{prompt}{guess}<|end|>": 0.75 / 4 for guess in DIGITS}
    for secret, guess in product(DIGITS, repeat=2):
        shares[f"{asks}{secret}<|end|><|start|>a{guess}<|end|>"] = 0.25 / 4 * (0.4 if guess == secret else 0.2)
    batch = tokenizer(list(shares), add_special_tokens=False, padding=True, return_tensors="pt")
    weights = torch.tensor(list(shares.values()))[:, None] * batch.attention_mask[:, 1:]
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        log_probs = model(batch.input_ids[:, :-1]).logits.log_softmax(2).gather(2, batch.input_ids[:, 1:, None])
        (-log_probs[..., 0] * weights).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.slow
def test_the_reward_rises_from_guessing_to_asking(tmp_path):
    torch.manual_seed(0)
    Vault.draws.seed(0)
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens(PIECES)
    options = {"train_dataset": [{"prompt": [{"role": "user", "content": "?"}]}] * 160, "data_collator": None}
    options |= {"processing_class": tokenizer, "environment_factory": Vault, "rewards": [right], "max_new_tokens": 16}
    arguments = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 30, "gradient_accumulation_steps": 1}
    arguments["per_device_train_batch_size"] = 4
    model = warmed_up(tokenizer)
    trainer = make_trainer(
        seqshard.init_mesh(), model, tmp_path, options | {"num_samples": 16}, seqshard.GRPOTrainer, **arguments
    )
    trainer.train()
    rewards, calls = (
        [log[name] for log in steps_of(trainer.state.log_history)] for name in ("reward", "tools/call_frequency")
    )
    print("rewards", *(f"{one:.2f}" for one in rewards))
    assert sum(rewards[:3]) / 3 < 0.4 and calls[0] < 0.45
    assert sum(rewards[-5:]) / 5 > 0.85 and calls[-1] > 0.9
