"""What test_offline.py runs, in a process of its own because HF_ENDPOINT is read at import."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import seqshard
from seqshard.cli.main import app
from seqshard.verification.subject import Subject
from seqshard.verification.verify import _read
from tests.support.recipes import fine_tune, recipe_in

_SHORT = ["sp=1", "train.max_steps=1", "data.eval=null", "model.loss_backend=torch", "train.batch_size=1"]


def load_in_every_way(folder):
    mesh, name = seqshard.init_mesh(), str(folder / "model")
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2
    (data := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    (prompts := folder / "prompts.jsonl").write_text('{"prompt": "a"}\n')

    judge = [f"data.train={data}", f"output_dir={folder}/judge", "lora.rank=2", "lora.merge=true"]
    online = [f"data.train={prompts}", f"rl.reward_models={folder}/judge/merged", "rl.reward_functions=null"]
    online += ["rl.reward_weights=null", "lora.rank=null", "rl.max_new_tokens=2", "train.save_steps=1"]
    for method, overrides in ("reward", judge), ("grpo", online):
        assert fine_tune(mesh, [recipe_in(folder, f"smollm2-135m-{method}", *_SHORT, *overrides)]) is None

    app(["plan", name, "--length", "64", "--gpus", "1"], standalone_mode=False)
    app(["inspect", str(data), "--model", name], standalone_mode=False)
    Subject(*_read(name, None, False), length=48, has_weights=True).stock_model(mesh.device, torch.float32)
    seqshard.load_stage(AutoModelForCausalLM.from_pretrained, name, mesh=mesh).train()

    # A script that loads the stock way, with Hub kernels on.
    model, reference = (AutoModelForCausalLM.from_pretrained(name).to(mesh.device) for _ in range(2))
    seqshard.parallelize(model, mesh, loss_backend="torch").train().eval()
    seqshard.DPOTrainer(
        model,
        TrainingArguments(folder / "script", max_steps=1, save_strategy="no"),
        reference_model=reference,
        train_dataset=pairs,
        processing_class=AutoTokenizer.from_pretrained(name),
    ).train()


def give_back_stock_model(folder):
    mesh = seqshard.init_mesh()
    model = AutoModelForCausalLM.from_pretrained(folder / "model").to(mesh.device)
    model = seqshard.unparallelize(seqshard.parallelize(model, mesh)).train()
    assert not model.use_kernels
    model(torch.tensor([[3, 4]], device=mesh.device))
