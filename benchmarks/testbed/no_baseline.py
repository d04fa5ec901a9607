"""A handicap that the testbed must find: the reward itself is the advantage, with no group mean taken from it."""

from torch import Tensor

from minigrpo.cli import train_command


def no_baseline(rewards: Tensor) -> Tensor:
    return rewards


if __name__ == "__main__":
    raise SystemExit(train_command(advantages=no_baseline))
