"""What a run's model loses when its weights are rounded: python -m benchmarks.rounding RUN_DIR

The passes stay in fp32, so that only the weights differ. Each row of the table answers 256 test rows greedily.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from minigrpo import Config
from minigrpo.backend.allocator import tune_allocator
from minigrpo.backend.export import merged
from minigrpo.evidence.evaluate import Evaluation, generate
from minigrpo.evidence.record import read_record
from minigrpo.huggingface import load_model
from minigrpo.run import checkpoint
from minigrpo.run.prepare import prepare
from minigrpo.run.settings import Choices

ROWS = 256


def q8_0(weight: Tensor) -> Tensor:
    """As llama.cpp stores a matrix: blocks of 32 whole numbers up to 127, each block with one fp16 scale."""
    if weight.dim() < 2:
        return weight
    blocks = weight.view(-1, 32)
    scale = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scale).nan_to_num().round() * scale.half()).view_as(weight)


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "fp32": Tensor.float,
    "fp16": Tensor.half,
    "bf16": Tensor.bfloat16,
    "q8_0": q8_0,
}


@torch.no_grad()
def main(run: Path) -> None:
    setup = prepare(Choices(Config(precision="fp32"), record=read_record(run)), "evaluate")
    examples = Evaluation(setup, ROWS).chosen(setup, "test")
    base = dict(load_model(setup.base).named_parameters())
    trained = checkpoint.weights(run)
    trained = merged(trained, setup.base) if setup.config.lora_rank else trained
    model = setup.load(setup.base)
    change = math.hypot(*((trained[name] - base[name]).norm() for name in base))
    unrounded = None
    print("| weights | error over the change | right | answers as in fp32 |\n|---|---|---|---|")
    for label, rounded in [*ROUNDINGS.items(), ("untrained", None)]:
        for name, weight in model.named_parameters():
            weight.copy_(rounded(trained[name]) if rounded else base[name])
        error = math.hypot(*((weight - trained[name]).norm() for name, weight in model.named_parameters()))
        answers = generate(setup, model, examples, 0, label)
        unrounded = unrounded or answers
        right = fmean(score.right for (score,) in setup.score(examples, answers))
        same = fmean(ours == theirs for ours, theirs in zip(answers, unrounded, strict=True))
        print(f"| {label} | {error / change:.2f} | {right:.1%} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    tune_allocator()
    main(parser.parse_args().run)
