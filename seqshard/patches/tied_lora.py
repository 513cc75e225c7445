from seqshard.patches.checks.tied_lora import check_unsharded  # noqa: F401
