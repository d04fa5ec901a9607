"""A GRPO step in minigrpo and in TRL, beside the least time that the hardware allows: python -m benchmarks.speed"""

import argparse
import multiprocessing
import platform
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from minigrpo import Config
from minigrpo.backend.allocator import tune_allocator
from minigrpo.backend.device import best_precision, choose_device
from minigrpo.evidence.tables import aligned
from minigrpo.huggingface import locate

from .contenders import Timing, Workload, run_minigrpo, run_trl
from .floor import floor_seconds
from .random_model import write_random_model

LENGTHS = {"sql": (256, 48), "long": (64, 256)}  # prompt tokens, new tokens


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a fresh process, so that its peak memory is its own, with the commands' allocator settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=tune_allocator) as pool:
        return pool.submit(function, *arguments).result()


def compare(workload: Workload, trl_batches: list[int]) -> str:
    timings: dict[str, Timing] = {"minigrpo": alone(run_minigrpo, workload)}
    for vllm in (False, True) if find_spec("vllm") else (False,):
        for batch in trl_batches:
            timings[f"TRL{' with vLLM' * vllm}, micro-batch {batch}"] = alone(run_trl, workload, batch, vllm)
    rows, ours = [], median(timings["minigrpo"].steps[1:])
    for name, t in timings.items():
        step, sampling = median(t.steps[1:]), median(t.sampling[1:])
        rows.append((name, step, step / ours, sampling, step - sampling, t.start_up, t.steps[0], t.peak_bytes / 1e9))
    sampling, learning = alone(floor_seconds, workload)
    floor = ("floor", sampling + learning, (sampling + learning) / ours, sampling, learning)
    header = ["", "step s", "x minigrpo", "sampling s", "the rest s", "start-up s", "first step s", "peak GB"]
    cells = [[str(name), *(f"{value:.3g}" for value in values)] for name, *values in (*rows, floor)]
    cells[-1] += [""] * (len(header) - len(floor))
    return aligned([header, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Config.model, help="or 'random': the default model's shape, with no hub")
    parser.add_argument("--device")
    parser.add_argument("--workloads", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--prompts", type=int, help="groups of 8 in a step (default: 16 on a GPU, 4 on a CPU)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--trl-batches", nargs="*", type=int, help="TRL's micro-batch sizes to try; none skips TRL")
    parser.add_argument("--precision", choices=("bf16", "fp32"))
    parser.add_argument("--ranks", nargs="+", type=int, default=[32, 0], help="of the adapters; 0 trains all weights")
    flags = parser.parse_args()

    device = choose_device(flags.device)
    precision, on_cpu = flags.precision or best_precision(device), device.type == "cpu"
    prompts = flags.prompts or (4 if on_cpu else 16)
    batches = flags.trl_batches if flags.trl_batches is not None else [2, 4, 8] if on_cpu else [16, 32, 64]
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} {device}"
    print(f"{hardware}, {torch.get_num_threads()} threads, {precision}, torch {version('torch')}, TRL {version('trl')}")
    with tempfile.TemporaryDirectory() as scratch:
        model = alone(write_random_model, Path(scratch)) if flags.model == "random" else locate(flags.model)
        for name, rank in product(flags.workloads, flags.ranks):
            workload = Workload(model, str(device), precision, prompts, *LENGTHS[name], flags.steps + 1, lora_rank=rank)
            print(f"\n{name}: {prompts} x {workload.rollouts}, prompt and new tokens {LENGTHS[name]}, rank {rank}")
            print(compare(workload, batches), flush=True)


if __name__ == "__main__":
    main()
