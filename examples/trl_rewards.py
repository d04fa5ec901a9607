"""Reward functions as TRL takes them. Each column of the data arrives as a keyword argument.

python train.py --data examples/sums.jsonl --reward examples/trl_rewards.py:right examples/trl_rewards.py:brief
"""

import re
from typing import Any


def right(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[float]:
    """1 if the last number in the completion is the answer."""
    last_numbers = [re.findall(r"-?\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(found == [str(wanted)]) for found, wanted in zip(last_numbers, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(ids) / 1000 for ids in completion_ids]
