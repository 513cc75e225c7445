"""What DeepSpeed would load in every rank for its first engine: Inductor, and the kind of CPU from a subprocess."""

from seqshard.cli.common import quick_imports

with quick_imports():
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
    from deepspeed.ops.op_builder.builder import _cpu_info

    _cpu_info()
