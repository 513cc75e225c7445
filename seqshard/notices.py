"""What a run tells its user once: a kernel that it has chosen, or a slow path that it has to take."""

import logging
import sys
from functools import cache

import torch.distributed as dist
from tqdm import tqdm

logger = logging.getLogger("seqshard")


@cache
def say_once(message: str) -> None:
    """On the first rank. As a warning, which Python prints in a script that has not set up logging."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        with tqdm.external_write_mode(sys.stderr):  # or it would join a progress bar's line
            logger.warning("seqshard: %s", message)
