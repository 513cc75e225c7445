"""The package's imports: their direction, and that they need no extra."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "seqshard").rglob("*.py")
}
# A folder may import those in the rows below it, and the modules at the top of the package.
LEVELS = [
    ["cli"],
    ["plan", "verification"],
    ["recipe"],
    ["trainer"],
    ["rollout"],
    ["patches"],
    ["mixers"],
    ["loss"],
    ["parallel"],
    ["data"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LEVELS) for folder in folders}
ENTRY_POINTS = {"seqshard", "seqshard.__main__"}


def imports(tree):
    """Also those in functions, those for types alone, and those by `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (name if (name := f"{node.module}.{one.name}") in MODULES else node.module for one in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"seqshard(\.\w+)+", str(node.value)):
            yield node.value


GRAPH = {name: set(imports(tree)) & MODULES.keys() for name, tree in MODULES.items() if name not in ENTRY_POINTS}


def folder(module):
    """None for a module at the top of the package."""
    name = module.split(".")[1]
    return name if (ROOT / "seqshard" / name).is_dir() else None


def points_down(importer, imported):
    if imported in ENTRY_POINTS:
        return False
    source, target = folder(importer), folder(imported)
    return target in (None, source) or (source is not None and DEPTH[source] < DEPTH[target])


def test_imports_point_down():
    assert {folder(name) for name in GRAPH} == {None, *DEPTH}
    assert [f"{name} imports {one}" for name, some in GRAPH.items() for one in some if not points_down(name, one)] == []


def test_the_model_code_does_not_import_the_data_pipeline():
    below_training = {"rollout", "patches", "mixers", "loss", "parallel"}
    users = {folder(name) for name, some in GRAPH.items() if "data" in map(folder, some)}
    assert "recipe" in users and not users & below_training


def test_no_modules_import_each_other_in_a_circle():
    assert set(TopologicalSorter(GRAPH).static_order()) == GRAPH.keys()


@pytest.mark.slow
def test_the_package_imports_without_its_extras():
    """Other libraries export some names only if these are installed."""
    hidden = ["deepspeed", "trl", "liger_kernel", "fla", "flash_attn"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import seqshard.recipe.run, seqshard.cli.main"
    code += "; [getattr(seqshard, name) for name in seqshard.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
