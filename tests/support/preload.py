"""What the server that forks the ranks imports. Frozen, none of it is copied when a rank collects garbage."""

from seqshard.cli.common import quick_imports

with quick_imports():
    import transformers.models.llama.modeling_llama  # noqa: F401

    import seqshard.trainer.trainer  # noqa: F401
