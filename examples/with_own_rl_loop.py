"""An RL framework's own loss, from log-probs and entropy: with_own_rl_loop.py MODEL CHATS.jsonl OUTPUT

In the place of rollouts, each chat's answer has an advantage of 1, and its first half alone one of -0.2.
"""

import json
import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import seqshard

name, chats, output = sys.argv[1:]
mesh = seqshard.init_mesh(sp=2)  # two ranks share each batch
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False).to(mesh.device)
policy = DistributedDataParallel(seqshard.parallelize(model, mesh))
optimizer = torch.optim.AdamW(policy.parameters(), lr=5e-5)


def sample(prompt: list[dict], answer: str) -> dict:
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": answer}])["input_ids"]
    return {"input_ids": ids, "labels": [-100] * start + ids[start:]}


lines = Path(chats).read_text().splitlines()
# The data is split by replica, not by rank, and each replica takes as many steps.
for line in lines[mesh.dp_rank :: mesh.dp_size][: len(lines) // mesh.dp_size]:
    *prompt, last = json.loads(line)["messages"]
    answers = last["content"], last["content"][: len(last["content"]) // 2]
    batch = DataCollatorForSeq2Seq(tokenizer)([sample(prompt, answer) for answer in answers]).to(mesh.device)
    advantages = torch.tensor([[1.0], [-0.2]], device=mesh.device)
    # Entry t of an output belongs to token t + 1.
    mask = batch.pop("labels")[:, 1:] != -100

    with torch.no_grad():
        old_log_probs = policy(**batch, output_log_probs=True).log_probs[:, :-1]
    for _ in range(2):
        out = policy(**batch, output_log_probs=True, output_entropy=True)
        ratio = (out.log_probs[:, :-1] - old_log_probs).exp()
        gains = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.01 * out.entropy[:, :-1]
        loss = -((gains * mask).sum(1) / mask.sum(1)).mean()  # as on one device: nothing is scaled by sp
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"loss {loss.item():.4f}")

if torch.distributed.get_rank() == 0:
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
torch.distributed.barrier()
