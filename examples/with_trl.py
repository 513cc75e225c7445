"""A TRL script, with packing and LoRA: with_trl.py MODEL CHATS.jsonl OUTPUT"""

import sys

import trl
from datasets import Dataset
from peft import LoraConfig

import seqshard


class SFTTrainer(seqshard.Trainer, trl.SFTTrainer):
    """TRL's data preparation and settings, with seqshard's steps."""


name, chats, output = sys.argv[1:]
trainer = SFTTrainer(
    model=name,
    args=trl.SFTConfig(
        output,
        model_init_kwargs={"use_kernels": False},  # on a GPU, they would be fetched from the Hub
        packing=True,
        max_length=1024,
        learning_rate=1e-4,
        logging_steps=1,
        bf16=False,
    ),
    train_dataset=Dataset.from_json(chats),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    mesh=seqshard.init_mesh(sp=2),
)
trainer.train()
trainer.save_model()
