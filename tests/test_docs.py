"""The manual's links, names and code."""

import re
import sys
from collections import Counter
from contextlib import chdir
from importlib import import_module
from urllib.parse import unquote, urlsplit

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

import seqshard
from seqshard.loss import PolicyObjective
from seqshard.recipe.schema import load_recipe, recipe_keys, train_arguments
from tests.support.chats import byte_tokenizer
from tests.support.commands import ROOT, run
from tests.support.launchers import launched
from tests.support.models import tiny

FOLDERS = ("docs", "examples", "recipes", "scripts", "seqshard", "tests")
PAGES = [*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def relative_links(text):
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"(`+).+?\1", "", text, flags=re.DOTALL))
    return [link for link in map(urlsplit, links) if not link.scheme]


def anchors(page):
    """As GitHub makes them, which numbers a heading that comes again."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name, count in names.items() for number in range(count)}


def resolves(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or (target.suffix == ".md" and link.fragment in anchors(target)))


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in relative_links(prose(page))]
    assert links
    assert [f"{page.relative_to(ROOT)}: {link.geturl()}" for page, link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    manual = prose(ROOT / "README.md").partition("\n## Manual\n")[2]
    rows = "\n".join(line for line in manual.splitlines() if line.startswith("|"))
    listed = {ROOT / link.path for link in relative_links(rows)}
    assert sorted(set((ROOT / "docs").rglob("*.md")) - listed) == []


def test_the_errors_that_the_api_lists_are_those_that_seqshard_offers():
    listed = re.findall(r"^\| `(\w+Error)`", prose(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(name for name in seqshard.__all__ if name.endswith("Error"))


def test_every_page_that_a_message_or_comment_names_exists():
    files = [
        file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".sh", ".yaml")
    ]
    named = {(file, page) for file in files for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named
    assert sorted(f"{file.relative_to(ROOT)}: {page}" for file, page in named if not (ROOT / page).exists()) == []


def test_the_migration_table_names_only_recipe_keys():
    ours = re.findall(r"^\|(.*?)\|", prose(ROOT / "docs/migrating.md"), re.MULTILINE)
    keys = re.findall(r"`(.+?)`", " ".join(ours))
    assert keys
    assert set(keys) - set(recipe_keys()) == set()


def test_the_recipes_on_the_page_load(tmp_path):
    recipe, arguments, overrides = blocks(ROOT / "docs/recipes.md", "yaml")
    (tmp_path / "run.yaml").write_text(recipe)
    assert (ROOT / load_recipe(tmp_path / "run.yaml").data.train).exists()
    (tmp_path / "config.yaml").write_text(overrides)
    loaded = load_recipe(tmp_path / "config.yaml", ["model.name=model", "data.train=chats.jsonl", "output_dir=out"])
    assert "max_position_embeddings" in loaded.model.config
    (tmp_path / "arguments.yaml").write_text(recipe + arguments)
    assert train_arguments(load_recipe(tmp_path / "arguments.yaml"))["adam_beta2"] == 0.95


def _readers_names(mesh, code):
    """What a block takes for granted that its reader has. Only one that parallelizes the model gets a stock one."""
    model = AutoModelForCausalLM.from_pretrained("model", use_kernels=False).to(mesh.device).train()
    if not re.search(r"parallelize\(|Trainer\(", code):
        seqshard.parallelize(model, mesh)
    ids = torch.arange(3, 51).view(4, 12)
    data = Dataset.from_dict({"input_ids": ids.tolist(), "labels": ids.tolist()})
    args = TrainingArguments("out", max_steps=1, per_device_train_batch_size=2)
    if "resume_from_checkpoint" in code:
        earlier = AutoModelForCausalLM.from_pretrained("model", use_kernels=False)
        seqshard.Trainer(model=earlier, args=args, train_dataset=data, mesh=mesh).train()
        args.max_steps = 2
    batch, head = {"input_ids": ids.to(mesh.device), "labels": ids.to(mesh.device)}, model.lm_head.weight
    return {
        **{"seqshard": seqshard, "torch": torch, "trl": import_module("trl") if "trl." in code else None},
        **{"AutoModelForCausalLM": AutoModelForCausalLM, "DistributedDataParallel": DistributedDataParallel},
        **{"name": "model", "folder": f"copy-{mesh.sp_rank}", "tokenizer": AutoTokenizer.from_pretrained("model")},
        **{"mesh": mesh, "model": model, "args": args, "data": data, "batch": batch, "batches": [batch] * 2},
        **{"accelerator": Accelerator(), "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)},
        **{"loader": DataLoader(data, 2, collate_fn=default_data_collator), "advantages": torch.ones(ids.shape)},
        **{"hidden": head[:12].detach(), "weight": head, "targets": batch["labels"][0], "direction": head[0].detach()},
        **{"objective": PolicyObjective(torch.ones(12)), "sequence_ids": torch.arange(12, device=mesh.device) // 4},
    }


def _run_blocks(mesh, codes, folder):
    names = {}  # a block may use what an earlier one on its page has made
    for code in codes:
        with chdir(folder), launched({"ACCELERATE_USE_CPU": "1"} if mesh.device.type == "cpu" else {}):
            names |= _readers_names(mesh, code)
            exec(code, names)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_blocks_run(ranks, tmp_path, page):
    tokenizer = byte_tokenizer()
    tiny(vocab_size=len(tokenizer), pad_token_id=2, bos_token_id=0).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    scripts = [code for code in blocks(page, "python") if "__main__" in code]
    ranks(sp=2).run(_run_blocks, [code for code in blocks(page, "python") if code not in scripts], tmp_path)
    for script in scripts:
        (tmp_path / "script.py").write_text(script)
        run(sys.executable, "script.py", cwd=tmp_path, PYTHONPATH=ROOT)
