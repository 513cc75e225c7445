"""What rollouts did, for logs and tests."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Counters:
    """Calls add to the one that they are given. Prompts that are equal within a call count once."""

    prefilled_tokens: int = 0
    """Prompt tokens that this SP group computed before decoding."""
    reused_tokens: int = 0
    """Prompt tokens whose state came from handoffs."""
    rejections: Counter[str] = field(default_factory=Counter)
    """The handoffs that were not used, by reason."""
    received_bytes: int = 0
    """State that the other ranks of the SP group sent to this one."""
    decode_steps: int = 0
    """This rank's forwards that gave tokens."""
