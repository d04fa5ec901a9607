"""How much memory a run needs, worked out from the model's shape before any weight is loaded."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from ..batch import ATTENTION_PARITY, HEAD_CHUNK
from ..config import Config
from ..errors import UserError, say
from ..model import Architecture
from . import processes
from .device import DTYPES, cpu_has
from .graphs import LENGTHS

LOGIT_ROWS = 256  # tokens whose logits exist at one time in evaluation
LEAST_BUDGET = 256
PROCESS = 0.6e9  # Python, torch and the tokenizer on a CPU; kernels and workspaces on a GPU
ACCURACY = 1.2  # an estimate may be out by this factor, so only a job that is further over is refused


@dataclass(frozen=True)
class Footprint:
    """Bytes, for completions that run to their limit."""

    arch: Architecture
    config: Config
    longest_prompt: int

    @property
    def number(self) -> int:
        return DTYPES[self.config.precision].itemsize

    def parameters(self) -> tuple[int, int]:
        """Of the model, and of its adapters."""
        a = self.arch
        queries, keys = a.heads * a.head_width, a.kv_heads * a.head_width
        shapes = [(a.width, queries + 2 * keys), (queries, a.width), (a.width, 2 * a.mlp_width), (a.mlp_width, a.width)]
        model = a.layers * sum(map(math.prod, shapes)) + a.vocabulary * a.width * (1 if a.tied_head else 2)
        return model, a.layers * self.config.lora_rank * sum(map(sum, shapes))

    def packed_copies(self) -> tuple[int, int]:
        """A CPU's second copy of the weights: the one that `from_fp16` keeps, or the one that lasts while sampling."""
        model = self.parameters()[0] * (self.config.device == "cpu" and cpu_has("avx2"))
        return (2 * model, 0) if self.config.lora_rank and self.number == 4 else (0, model * self.number)

    def per_cached_token(self) -> int:
        return 2 * self.arch.layers * self.arch.kv_heads * self.arch.head_width * self.number

    def per_trained_token(self) -> int:
        """What the forward pass keeps for the backward one. A norm works in fp32 whatever the precision."""
        a = self.arch
        attention, mlp = (3 * a.heads + 3 * a.kv_heads) * a.head_width, 4 * a.mlp_width
        return a.layers * ((2 * a.width + attention + mlp) * self.number + 4 * a.width * 4)

    def evaluation_batch(self, rollouts: int) -> int:
        """How many prompts are answered together. Their cache takes no more than a training pass."""
        tokens = self.config.token_budget * (self.per_trained_token() // self.per_cached_token())
        return max(1, min(tokens // self.slots(rollouts), LOGIT_ROWS // rollouts))

    def slots(self, rollouts: int) -> int:
        return self.longest_prompt + rollouts * self.config.max_new_tokens

    def sampling(self, groups: int, rollouts: int) -> tuple[float, float]:
        """The cache, and each CUDA graph's logits; and the rest: logits, masks, a prefill, and a CPU's packed copy."""
        a, c, slots = self.arch, self.config, self.slots(rollouts)
        cache, prefilled = groups * slots * self.per_cached_token(), min(c.token_budget, groups * self.longest_prompt)
        rest = groups * rollouts * (3 * 4 * a.vocabulary + slots * (5 + a.heads // a.kv_heads * self.number))
        rest += prefilled * (2 * self.per_cached_token() + self.per_trained_token() // a.layers)
        in_graphs = c.device.startswith("cuda") * LENGTHS * groups * rollouts * 3 * 4 * a.vocabulary
        return cache + in_graphs, rest + self.packed_copies()[1]

    def learning(self, groups: int) -> float:
        a, c = self.arch, self.config
        sequence, rollouts = self.longest_prompt + c.max_new_tokens, c.rollouts_per_prompt
        tokens = min(max(c.token_budget, sequence, 1.5 * self.longest_prompt), groups * self.slots(rollouts))
        mask = tokens * min(tokens, sequence + ATTENTION_PARITY) * (5 + a.heads // a.kv_heads * self.number)
        logits = min(tokens, HEAD_CHUNK, groups * rollouts * c.max_new_tokens) * a.vocabulary * 4
        logits *= 4 if c.beta and c.kl == "summed" else 3
        head_gradient = 0 if c.lora_rank else a.vocabulary * a.width * self.number
        return tokens * self.per_trained_token() + mask + logits + head_gradient

    def evaluation(self) -> float:
        (model, adapters), c = self.parameters(), self.config
        stages = 2 if c.warm_start else 1
        weights = (model + stages * (adapters or model)) * self.number + self.packed_copies()[0]
        return PROCESS + weights + max(sum(self.sampling(self.evaluation_batch(n), n)) for n in (1, c.samples or 1))

    def training(self) -> float:
        (model, adapters), c = self.parameters(), self.config
        groups = math.ceil(c.prompts_per_step / int(os.environ.get("WORLD_SIZE", 1)))
        # For each trained number: itself, its gradient and two moments in fp32, and in bf16 a rounded copy.
        weights = (adapters or model) * (16 + 2 * (self.number == 2)) + model * self.number * bool(adapters or c.beta)
        weights += self.packed_copies()[0]
        cache, rest = self.sampling(groups, c.rollouts_per_prompt)
        kept = cache * c.device.startswith("cuda")  # CUDA graphs hold on to theirs
        merging = 4 * model * bool(adapters and c.device == "cpu")  # a second model, in fp32
        steps = PROCESS + weights + max(cache + rest, kept + self.learning(groups), merging)
        return max(steps, self.evaluation() if c.eval_examples else 0)


def free_memory(device: torch.device) -> float:
    """What this process could have in all, in bytes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    memory = psutil.virtual_memory()
    # Linux has a fixed swap space. macOS and Windows grow theirs to move other programs out of the way.
    limits = [PROCESS + memory.available + psutil.swap_memory().free if psutil.LINUX else memory.total]
    for container in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", container).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def plan(footprint: Footprint, training: bool, may_lower: bool) -> int:
    """The token budget, halved until the job fits if it `may_lower`. Says the estimate, or refuses the job."""
    config = footprint.config
    free = free_memory(torch.device(config.device))

    def needed(budget: int) -> float:
        job = replace(footprint, config=replace(config, token_budget=budget))
        return job.training() if training else job.evaluation()

    budget = config.token_budget
    while may_lower and budget >= 2 * LEAST_BUDGET and needed(budget) * ACCURACY > free:
        if needed(budget) == needed(LEAST_BUDGET):  # a sequence is never cut
            break
        budget //= 2
    estimate = f"about {needed(budget) / 1e9:,.1f} GB of memory, and {config.device} has {free / 1e9:,.1f} GB free"
    if needed(budget) > free:
        flags = ["--token-budget"] * (needed(LEAST_BUDGET) < 0.9 * needed(budget))
        flags += ["--prompts-per-step", "--rollouts-per-prompt"] if training else ["--samples"]
        advice = f"Lower {', '.join(flags)}, --max-new-tokens or --max-prompt-tokens"
        advice += ", or train adapters with --lora-rank 32" * (training and not config.lora_rank)
        if needed(budget) > free * ACCURACY:
            raise UserError(f"this needs {estimate}. {advice}")
        say(f"warning: memory may run out. {advice}.")
    if training and processes.leads():
        say(f"{config.model} needs {estimate} (--token-budget {budget})")
    return budget
