"""Every check that needs a GPU: python -m benchmarks.gpu

It needs pytest and SciPy, and no hub or TRL. It exits 1 if a check fails.
"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch

from minigrpo import Config, train
from minigrpo.backend.device import best_precision
from minigrpo.backend.files import read_lines
from minigrpo.huggingface import load_model
from minigrpo.sampler import GroupSampler

from .contenders import Workload, run_minigrpo
from .floor import floor_seconds
from .random_model import write_random_model
from .speed import LENGTHS, alone

TESTS = Path(__file__).parent.parent / "tests"


def graph_agrees(model: Path, device: str, lengths: tuple[int, int]) -> bool:
    """In fp32, where rounding seldom changes which token is the likeliest."""
    loaded, (prompt_tokens, new_tokens) = load_model(model, device), lengths
    prompts = torch.randint(1, 27, (8, prompt_tokens), generator=torch.Generator().manual_seed(0)).tolist()
    sampler = GroupSampler(
        model=loaded, ended=lambda _: False, max_new_tokens=new_tokens, temperature=0, token_budget=2048
    )
    graph = sampler(prompts, 2, [0])
    with patch.object(sampler, "decode_with_graphs", sampler.decode_distinct):
        eager = sampler(prompts, 2, [0])
    same = sum(ours == theirs for ours, theirs in zip(graph, eager, strict=True))
    print(f"graph and eager give the same tokens for {same} of {len(prompts)} prompts", flush=True)
    return same == len(prompts)


def learns(device: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        run_path(str(TESTS / "tiny.py"))["write_model"](Path(scratch, "tiny"))
        toy = Config(task=str(TESTS / "toy.py"), model=f"{scratch}/tiny", device=device, steps=30, eval_examples=0)
        toy.out, toy.recipe = f"{scratch}/run", "paper"
        rewards = [line["reward"] for line in read_lines(train(toy) / "metrics.jsonl")]
    print(f"the toy task's reward went from {rewards[0]:.2f} to {fmean(rewards[-5:]):.2f}", flush=True)
    return fmean(rewards[-5:]) > 0.8


def time_a_step(model: Path, rank: int, settings: dict[str, Any]) -> None:
    precision = best_precision(torch.device("cuda"))
    workload = Workload(model, "cuda", precision, 16, *LENGTHS["sql"], 8, lora_rank=rank, **settings)
    timing, floor = alone(run_minigrpo, workload), sum(alone(floor_seconds, workload))
    step = median(timing.steps[1:])
    print(
        f"16 x 8 in {precision}, rank {rank}, {settings}: {step:.3g} s a step"
        f" ({median(timing.sampling[1:]):.3g} s sampling, {timing.steps[0]:.3g} s the first),"
        f" {step / floor:.1f} times the floor; peak {timing.peak_bytes / 1e9:.1f} GB",
        flush=True,
    )


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and torch finds none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    names = ["cuda", "sampler", "trainer"] + ["adapters"] * bool(find_spec("peft"))
    files = [TESTS / f"test_{name}.py" for name in names]
    passed = [
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda and not pretended", *files]).returncode == 0
    ]
    with tempfile.TemporaryDirectory() as scratch:
        model = alone(write_random_model, Path(scratch))
        passed += [alone(graph_agrees, model, "cuda", LENGTHS["sql"]), alone(learns, "cuda")]
        for rank, settings in [(32, {"tuned": True}), (32, {}), (0, {}), (32, {"tuned": True, "compile": True})]:
            time_a_step(model, rank, settings)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
