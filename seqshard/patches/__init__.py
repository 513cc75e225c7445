"""`parallelize`, the forward that it gives a model, and the model families that it knows.

Read `forward` for a batch's way through a model, and `families/base` to add a family.
"""

from importlib import import_module
from pkgutil import iter_modules

from seqshard.patches import families

# Each file's families register themselves.
for _module in iter_modules(families.__path__):
    import_module(f"{families.__name__}.{_module.name}")
