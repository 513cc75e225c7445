"""Scan seqshard for what it takes from other libraries' internals, and look names up in those libraries' source."""

import ast
import re
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import getattr_static
from pathlib import Path
from pkgutil import resolve_name

PACKAGE = Path(find_spec("seqshard").origin).parent
# Python documents these, in spite of their underscore.
STANDARD = {"_asdict", "_current_frames", "_exit", "_fields", "_replace"}
# A string that is passed to one of these is a part of a word, and not a name.
STRING_METHODS = {"endswith", "partition", "removesuffix", "rpartition"}
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


@cache
def modules():
    """seqshard's syntax trees, by module name."""
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): parsed(path)
        for path in sorted(PACKAGE.rglob("*.py"))
    }


@cache
def parsed(path):
    return ast.parse(path.read_bytes())


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in STANDARD and not name.startswith("_seqshard")


def is_on_self(node):
    """Whether an attribute is one of `self`, `cls` or `super()`."""
    return getattr(getattr(node.value, "func", node.value), "id", None) in ("self", "cls", "super")


@cache
def defined_in(tree):
    """Functions, classes, variables and arguments, and the attributes that are set on `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, FUNCTIONS | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and node.keywords and ast.unparse(node.func) == "vars(self).update":
            names.update(keyword.arg for keyword in node.keywords)
    return names


@cache
def referred_to_in(tree):
    """Attributes, variables and strings. A definition, a comment or a docstring does not refer to a name."""
    fields = {ast.Attribute: "attr", ast.Name: "id", ast.Constant: "value"}
    return {getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields}


def members(definition):
    """The methods and class attributes in a class's body."""
    for node in definition.body:
        if isinstance(node, FUNCTIONS):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def arguments_in(tree):
    return (node.arg for node in ast.walk(tree) if isinstance(node, ast.arg))


def imported_by(tree):
    """As dotted paths."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


@cache
def classes():
    """seqshard's class definitions, by dotted path."""
    found = ((module, node) for module, tree in modules().items() for node in ast.walk(tree))
    return {f"{module}.{node.name}": node for module, node in found if isinstance(node, ast.ClassDef)}


def path_of(cls):
    return f"{cls.__module__}.{cls.__name__}"


@cache
def ancestors(path):
    """Those of another library, and the definitions of those that are seqshard's, itself included."""
    bases = [eval(ast.unparse(base), vars(import_module(path.rpartition(".")[0]))) for base in classes()[path].bases]
    lineage = [cls for base in bases for cls in getattr(getattr(base, "__origin__", base), "__mro__", ())]
    foreign = [cls for cls in lineage if cls.__module__.partition(".")[0] not in {"seqshard", *sys.stdlib_module_names}]
    return foreign, [classes()[own] for own in (path, *map(path_of, lineage)) if own in classes()]


def overrides(stand_ins):
    """The other libraries' methods that a class of seqshard overrides, as (the parent's path, the method).

    `stand_ins` gives the path of a parent to each class that imitates one without inheriting from it.
    """
    found = set()
    for path in classes():
        parents, definitions = ancestors(path)
        parents = [resolve_name(stand_ins[path])] if path in stand_ins else parents
        for name in {name for definition in definitions for name in members(definition) if not name.startswith("__")}:
            owners = [cls for cls in parents if hasattr(getattr_static(cls, name, None), "__get__")]
            found |= {(path_of(owner), name) for owner in owners[:1]}
    return found


def private_names(known, stand_ins):
    """The private names that seqshard uses and that are not its own, each with one module that uses it.

    A name is seqshard's own where that module, or one that it imports, defines it. Those that are `known` to be
    another library's too are its own only on `self`.
    """
    found = {}
    for module, tree in modules().items():
        imports = set(imported_by(tree))
        own = defined_in(tree).union(*(defined_in(modules()[one]) for one in imports & modules().keys())) - set(known)
        paths = [path for path in imports if not path.startswith("seqshard")]
        names = {part for path in paths for part in path.split(".") if is_private(part)}
        found |= dict.fromkeys(names | (set(_names_on_others(tree, known)) - own), module)

    defined = set().union(*map(defined_in, modules().values()))
    referred_to = set().union(*map(referred_to_in, modules().values()))
    found |= {name: parent for parent, name in overrides(stand_ins) if is_private(name)}
    for path, definition in classes().items():
        parents, _ = ancestors(path)
        on_self = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute) and is_on_self(node)}
        inherited = set().union(*(names_in(path_of(parent)) for parent in parents))
        # A name that seqshard never sets, or one that a parent from another library has.
        names = (on_self - defined) | ({*on_self, *members(definition), *arguments_in(definition)} & inherited)
        # A method that nothing here calls is there for another library to call.
        methods = {node.name for node in definition.body if isinstance(node, FUNCTIONS) and not node.decorator_list}
        found |= dict.fromkeys(filter(is_private, names | (methods - referred_to)), path)
    return found


def _names_on_others(tree, known):
    """Attributes of anything but `self`, keyword arguments, and strings such as `getattr` and `vars` take."""
    fragments = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_on_self(node):
            if is_private(node.attr) or getattr(node.value, "attr", None) == "_C":
                yield node.attr
        elif isinstance(node, ast.keyword) and is_private(node.arg or ""):
            yield node.arg
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in STRING_METHODS:
            fragments.update(part for argument in node.args for part in ast.walk(argument))
        elif isinstance(node, ast.JoinedStr):
            fragments.update(node.values)
            start = node.values[0].value if node.values else None
            if isinstance(start, str) and is_private(start):  # f"_global{kind}" stands for all that begin so
                yield from [name for name in known if name.startswith(start)] or [start]
        elif isinstance(node, ast.Constant) and node not in fragments and re.fullmatch(r"[\w.]+", str(node.value)):
            yield from filter(is_private, str(node.value).split("."))


@cache
def source_of(path):
    """The syntax tree of an installed module or of a class in it, without importing it. None if it has no source."""
    library, *parts = path.split(".")
    place = Path(find_spec(library).origin).parent
    while parts and (place / parts[0]).is_dir():
        place /= parts.pop(0)
    is_module = parts and (place / f"{parts[0]}.py").is_file()
    file = place / f"{parts.pop(0) if is_module else '__init__'}.py"
    tree = parsed(file) if file.is_file() else None
    for name in parts:
        tree = tree and next((node for node in tree.body if getattr(node, "name", None) == name), None)
    return tree


@cache
def names_in(path):
    """All that a module defines or refers to. Of a class: its members, their arguments and the attributes they use."""
    tree = source_of(path)
    if isinstance(tree, ast.ClassDef):
        return {
            *members(tree),
            *arguments_in(tree),
            *(node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
        }
    return set() if tree is None else defined_in(tree) | referred_to_in(tree)


def exists(owner, name):
    """In the owner's source, which also shows what its instances have, or else as compiled code or a submodule."""
    if name in names_in(owner):
        return True
    try:
        resolve_name(f"{owner}.{name}")
    except (AttributeError, ImportError):
        return False
    return True


def is_called(name, caller):
    """Whether the source of `caller` reads this method: a class on `self`, a module on anything."""
    tree = source_of(caller)
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == name]
    return any(map(is_on_self, uses)) if isinstance(tree, ast.ClassDef) else bool(uses)
