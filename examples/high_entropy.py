"""Train only on the tokens where the policy was least sure, which are where its answers fork.

From "Beyond the 80/20 Rule" (arXiv 2506.01939). The paper ranks the tokens of a whole batch. A loss sees one
micro-batch, so this ranks those of each completion, and its gradient does not depend on the cut.

python -m benchmarks.testbed examples/high_entropy.py -- --share 0.3
"""

from torch import Tensor

from minigrpo.cli import train_command
from minigrpo.grpo import Tokens, token_ratio_loss

OPTIONS = {"share": 0.2}  # of each completion's tokens, rounded up


def high_entropy(tokens: Tokens, low: float, high: float) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    entropy = tokens.entropy.detach().masked_fill(~tokens.mask, -1)
    rank = entropy.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    lengths = tokens.mask.sum(-1, keepdim=True)
    kept = rank < OPTIONS["share"] * lengths
    scale = lengths / kept.sum(-1, keepdim=True).clamp(min=1)  # a mean over the kept tokens, as in the paper
    loss, was_clipped = token_ratio_loss(tokens, low, high)
    return loss * kept * scale, was_clipped & kept, {"kept": kept}


if __name__ == "__main__":
    raise SystemExit(train_command(loss=high_entropy, options=OPTIONS))
