"""A transformers script. Only the two marked lines are seqshard's: with_trainer.py MODEL CHATS.jsonl OUTPUT"""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments

import seqshard

name, chats, output = sys.argv[1:]
# Before the model, which ZeRO-3 then shards as it loads.
args = TrainingArguments(output, per_device_train_batch_size=2, num_train_epochs=2, logging_steps=1)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False)


def tokenize(sample: dict) -> dict:
    ids = tokenizer.apply_chat_template(sample["messages"])["input_ids"]
    return {"input_ids": ids, "labels": ids}


trainer = seqshard.Trainer(  # in the place of transformers.Trainer
    model=model,
    args=args,
    train_dataset=Dataset.from_json(chats).map(tokenize),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    processing_class=tokenizer,
    mesh=seqshard.init_mesh(sp=2),  # two ranks share each batch
)
trainer.train()
trainer.save_model()
