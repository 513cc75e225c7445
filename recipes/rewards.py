"""The rewards of the GRPO and PPO recipes. `answer` is a column of their data."""

import re
from typing import Any


def correct(completions: list[Any], answer: list[int]) -> list[float]:
    """Whether the last number of the response is the answer."""
    numbers = [re.findall(r"\d+", messages[-1]["content"]) for messages in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def brief(completion_ids: list[list[int]]) -> list[float]:
    return [-len(tokens) / 16 for tokens in completion_ids]
