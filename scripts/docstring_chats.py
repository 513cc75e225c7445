"""Write train.jsonl and eval.jsonl: questions about Python's standard library, answered by its docstrings."""

import argparse
import importlib
import inspect
import json
import random
from pathlib import Path

# No module is in both, so the held-out loss cannot fall through memorising.
MODULES = {
    "train": "argparse ast calendar codecs difflib ftplib gzip inspect logging mailbox pathlib pickle pydoc "
    "shutil smtplib statistics subprocess tarfile threading traceback",
    "eval": "base64 configparser heapq ipaddress random tempfile textwrap zipfile",
}
SAMPLES = {"train": 400, "eval": 24}
ANSWER_CHARACTERS = range(60, 500)


def questions(module_name: str) -> dict[str, str]:
    """A question for each docstring of the module's public functions, classes and methods."""
    found = {}
    for name, member in vars(importlib.import_module(module_name)).items():
        if name.startswith("_") or getattr(member, "__module__", None) != module_name:
            continue
        methods = vars(member).items() if inspect.isclass(member) else ()
        public = {f"{name}.{key}": value for key, value in methods if inspect.isfunction(value) and key[0] != "_"}
        for path, value in {name: member, **public}.items():
            answer = inspect.cleandoc(value.__doc__ or "")
            if callable(value) and len(answer) in ANSWER_CHARACTERS:
                found[answer] = f"What does `{module_name}.{path}` do in Python?"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for split, modules in MODULES.items():
        pairs = [pair for module in modules.split() for pair in questions(module).items()]
        random.Random(0).shuffle(pairs)
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for answer, question in pairs[: SAMPLES[split]]:
                messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    main()
