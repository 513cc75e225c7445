"""GRPO on a game with a tool, for a model that was tuned for tools: with_tools.py MODEL STEPS OUTPUT"""

import random
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import seqshard


class Guessing:
    """An environment in TRL's form. Each episode has its own, and its public methods are the tools."""

    def reset(self, seed: int, **record: object) -> str:
        self._secret, self._has_won = random.Random(seed).randint(1, 20), False
        return " It is from 1 to 20."  # added to the prompt

    def guess(self, number: int) -> str:
        """Says how a number compares with the secret one.

        Args:
            number: The guess.
        """
        self._has_won |= number == self._secret
        return "right" if number == self._secret else "too low" if number < self._secret else "too high"

    def get_reward(self) -> float:
        return float(self._has_won)


name, steps, output = sys.argv[1:]
args = TrainingArguments(output, per_device_train_batch_size=2, max_steps=int(steps), logging_steps=1)
trainer = seqshard.GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False),
    args,
    train_dataset=[{"prompt": [{"role": "user", "content": "Guess my number."}], "seed": seed} for seed in range(1000)],
    processing_class=AutoTokenizer.from_pretrained(name),
    mesh=seqshard.init_mesh(sp=2),
    environment_factory=Guessing,
    max_tool_calling_iterations=5,
    max_new_tokens=512,  # for all turns and the tool's results together
)
trainer.train()
trainer.save_model()
