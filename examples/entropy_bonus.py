"""GRPO with an entropy bonus, which resists a policy that grows too sure of itself.

From "Asynchronous Methods for Deep Reinforcement Learning" (arXiv 1602.01783).

python -m examples.entropy_bonus --task sql --steps 3 --bonus 0.02
"""

from torch import Tensor

from minigrpo.cli import train_command
from minigrpo.grpo import Tokens, token_ratio_loss

OPTIONS = {"bonus": 0.01}


def loss_with_bonus(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor]:
    """GRPO's clipped loss, less the bonus times the entropy of the policy at each token."""
    loss, was_clipped = token_ratio_loss(tokens, low, high)
    return loss - OPTIONS["bonus"] * tokens.entropy, was_clipped


if __name__ == "__main__":
    raise SystemExit(train_command(loss=loss_with_bonus, options=OPTIONS))
