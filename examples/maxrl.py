"""Divide by the group's mean reward, and not by its spread, so that a rare success counts for much more.

From "Maximum Likelihood Reinforcement Learning" (MaxRL, arXiv 2602.02710). No reward may be below 0.

python -m benchmarks.testbed examples/maxrl.py
"""

from torch import Tensor

from minigrpo import UserError
from minigrpo.cli import train_command


def maxrl(rewards: Tensor) -> Tensor:
    """A = (r - mean(r)) / mean(r) within each group. A group with no success has 0 / 0, and so no advantage."""
    if (rewards < 0).any():
        raise UserError("MaxRL needs rewards of 0 or more")
    mean = rewards.nanmean(-1, keepdim=True)
    return ((rewards - mean) / mean).nan_to_num(0.0)


if __name__ == "__main__":
    raise SystemExit(train_command(advantages=maxrl))
