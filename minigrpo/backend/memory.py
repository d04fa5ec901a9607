"""A rough estimate of the memory that training needs on a CPU, where running out kills the process unannounced."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from .. import distributed
from ..batch import HEAD_CHUNK
from ..config import Config
from ..errors import UserError, say
from ..model import Architecture

PROCESS = 0.6e9  # bytes for Python, torch and the tokenizer
ACCURACY = 1.2  # the estimate may be out by this factor, so only a job that is further over is refused


def parameters(a: Architecture, lora_rank: int) -> tuple[int, int]:
    """How many the model has, and how many are trained."""
    queries, keys = a.heads * a.head_width, a.kv_heads * a.head_width
    shapes = [(a.width, queries + 2 * keys), (queries, a.width), (a.width, 2 * a.mlp_width), (a.mlp_width, a.width)]
    model = a.layers * sum(map(math.prod, shapes)) + a.vocabulary * a.width * (1 if a.tied_head else 2)
    return model, a.layers * lora_rank * sum(map(sum, shapes)) or model


def activations_per_token(a: Architecture) -> int:
    """About how many numbers the forward pass keeps for the backward pass."""
    return a.layers * (9 * a.width + 4 * a.mlp_width)


def training_bytes(a: Architecture, c: Config, longest_prompt: int) -> float:
    """For completions that run to their limit."""
    (model, trained), size = parameters(a, c.lora_rank), 2 if c.precision == "bf16" else 4
    # The reference and a packed copy; and for each trained number, itself, its gradient and two moments in fp32.
    weights = model * (size + 2) + 16 * trained
    groups = math.ceil(c.prompts_per_step / distributed.count())
    in_step = groups * (longest_prompt + c.rollouts_per_prompt * c.max_new_tokens)
    cache = in_step * 2 * a.layers * a.kv_heads * a.head_width * size
    tokens = min(in_step, max(c.token_budget, 1.5 * longest_prompt, longest_prompt + c.max_new_tokens))  # in one pass
    activations = tokens * activations_per_token(a) * size
    logits = min(tokens, HEAD_CHUNK) * a.vocabulary * 12
    return PROCESS + weights + max(cache, activations + logits, 4 * model)  # the last is for the export


def free_memory() -> float:
    """What this process could have in all, in bytes."""
    memory = psutil.virtual_memory()
    # Linux has a fixed swap space. macOS and Windows grow theirs to move other programs out of the way.
    limits = [PROCESS + memory.available + psutil.swap_memory().free if psutil.LINUX else memory.total]
    for container in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", container).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_memory(architecture: Architecture, config: Config, longest_prompt: int) -> None:
    needed, free = training_bytes(architecture, config, longest_prompt), free_memory()
    estimate = f"{config.model} needs about {needed / 1e9:,.1f} GB of memory, and cpu has {free / 1e9:,.1f} GB free"
    advice = "Lower --token-budget, --prompts-per-step, --rollouts-per-prompt, --max-new-tokens or --max-prompt-tokens"
    advice += "" if config.lora_rank else ", or train adapters with --lora-rank 32"
    if needed > free * ACCURACY:
        raise UserError(f"{estimate}. {advice}")
    say(f"warning: {estimate}. {advice}." if needed > free else estimate)
