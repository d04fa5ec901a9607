"""What a step asks of the host of a GPU, measured without one: python -m benchmarks.host [COMMIT ...]

The model has the default one's depth and next to no width. Waits, captures and operations are counted on the tests'
pretended GPU. Its checks are slow, so the host's time comes from the same path without them: all of a step but the
model's own operations, and without the pinning and launching of copies, which need a GPU.
Each COMMIT is measured beside the working tree.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from minigrpo import Config, Example, Score, Task, batch, grpo, train
from minigrpo.backend.fast_sampler import FastSampler
from minigrpo.backend.optimizer import Optimizer
from minigrpo.model import Model
from minigrpo.sampler import GroupSampler, State
from minigrpo.trainer import Trainer

ROOT = Path(__file__).resolve().parent.parent
PROMPTS, PROMPT_TOKENS, NEW_TOKENS, TIMED_STEPS = 16, 256, 48, 20
ON_THE_DEVICE = [(Model, "forward"), (Model, "empty_cache"), (GroupSampler, "step"), (GroupSampler, "draw")]
ON_THE_DEVICE += [(batch, "head_log_probs"), (torch.Tensor, "backward"), (Optimizer, "step")]  # type: ignore[list-item]


class Random(Task):
    stop_text = "z"

    def splits(self) -> dict[str, list[Example]]:
        rng = random.Random(0)
        return {"train": [Example(" ".join(rng.choices(string.ascii_lowercase, k=PROMPT_TOKENS))) for _ in range(160)]}

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        return [Score(len(text) % 7) for text in completions]


def ending_in_the_stop_text(sampler: FastSampler, *arguments: Any) -> State:
    """As a real model's completions do."""
    state = sampler.decode_graph(*arguments)
    state.output[-1] = 1 + string.ascii_lowercase.index(Random.stop_text)
    return state


def run(model: str, device: str, steps: int) -> None:
    sizes = {"prompts_per_step": PROMPTS, "max_new_tokens": NEW_TOKENS, "token_budget": 8192, "lora_rank": 2}
    with tempfile.TemporaryDirectory() as out:
        train(
            Config(model=model, device=device, precision="fp32", steps=steps, eval_examples=0, out=out, **sizes),
            Random(),
        )


def host_milliseconds(model: str) -> float:
    """The median from one update to the next, logs included."""
    on_device, depth, updates = 0.0, 0, []

    def apart(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            nonlocal on_device, depth
            started, depth = time.perf_counter(), depth + 1
            result = function(*arguments, **options)
            depth -= 1
            on_device += (time.perf_counter() - started) * (depth == 0)
            if function.__qualname__ == "Optimizer.step":
                updates.append(time.perf_counter() - on_device)
            return result

        return timed

    with ExitStack() as stack:
        for owner, name in ON_THE_DEVICE:
            stack.enter_context(patch.object(owner, name, apart(getattr(owner, name))))
        stack.enter_context(patch.object(batch.Batch, "mask", property(apart(vars(batch.Batch)["mask"].fget))))
        stack.enter_context(patch.object(FastSampler, "complete", ending_in_the_stop_text))
        stack.enter_context(patch("minigrpo.backend.fast_sampler.cuda_graph", lambda step: step))
        run(model, "cpu", TIMED_STEPS + 1)
    return 1000 * median(later - earlier for earlier, later in pairwise(updates))


def counts(model: str) -> dict[str, int]:
    """Of the second step; but the captures are those of both."""
    from pretend_cuda import pretend_cuda

    found: dict[str, int] = {}

    def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            waits, result = gpu.waits, function(*arguments)
            found[name] = gpu.waits - waits
            return result

        return call

    with (
        patch.object(FastSampler, "__call__", counted("waits in sampling", FastSampler.__call__)),
        patch.object(Trainer, "learn", counted("waits in learning", Trainer.learn)),
        patch("minigrpo.trainer.grpo_loss", wraps=grpo.grpo_loss) as loss,
        pretend_cuda() as gpu,
    ):
        run(model, "cuda", 2)
    found["micro-batches"] = loss.call_count // 2
    return found | {"graphs captured": gpu.graphs, "operations in a decode step": gpu.operations_in_graph}


def main(commits: list[str]) -> None:
    from minigrpo.evidence.tables import aligned

    from .random_model import write_random_model

    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        narrow = {"hidden_size": 4, "shared_intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        model = write_random_model(Path(scratch), vocab_size=2000, **narrow)
        for commit in [*commits, ""]:
            tree = Path(tempfile.mkdtemp(dir=scratch)) if commit else ROOT
            if commit:
                archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
                subprocess.run(["tar", "-xC", tree], input=archive, check=True)
            variables = {"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT / "tests")]), "OMP_NUM_THREADS": "1"}
            printed = subprocess.check_output(
                [sys.executable, __file__, "--measure", model], env=os.environ | variables
            )
            columns[commit or "working tree"] = json.loads(printed)
    names = columns["working tree"]
    print(aligned([["", *columns], *([name, *(f"{c[name]:.0f}" for c in columns.values())] for name in names)]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps({"host milliseconds": host_milliseconds(sys.argv[2])} | counts(sys.argv[2])))
    else:
        main(sys.argv[1:])
