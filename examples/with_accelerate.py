"""A plain accelerate loop. Only the three marked lines are seqshard's: with_accelerate.py MODEL CHATS.jsonl OUTPUT"""

import sys

import torch
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import seqshard

name, chats, output = sys.argv[1:]
accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False).train()
encoded = (tokenizer.apply_chat_template(sample["messages"])["input_ids"] for sample in Dataset.from_json(chats))
samples = [{"input_ids": ids, "labels": ids} for ids in encoded]
loader = DataLoader(samples, batch_size=2, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))

mesh = seqshard.init_mesh(sp=2)  # two ranks share each batch
model = seqshard.parallelize(model, mesh)  # each computes half of it
loader = seqshard.replica_loader(loader, mesh)  # and both are given the same one

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(2):
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.4f}")

weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=weights)
    tokenizer.save_pretrained(output)
accelerator.wait_for_everyone()
