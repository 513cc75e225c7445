from seqshard.patches.checks.guard import ModelGuard as Survey  # noqa: F401
