"""Makes the testbed's base model: python -m benchmarks.testbed.base FOLDER.

A real model learns from text that is only sometimes right, and GRPO brings out what it half knows. So this one first
learns from guides, who take a shortest way. Then it learns from travellers, of whom fewer know the way the farther the
goal is. The others follow the busiest roads, and arrive only by luck.
"""

import json
import random
import sys
from pathlib import Path

import torch

from minigrpo import Config, Example, train
from minigrpo.backend.allocator import tune_allocator
from minigrpo.backend.export import save_model
from minigrpo.huggingface import read_architecture
from minigrpo.model import Model

from ..random_model import write_tokenizer
from .routes import DISTANCES, FARTHEST, NEAREST, ROADS, TOWNS, Routes

WORDS = ["<end>", "to", *TOWNS]
SHAPE = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 160,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "eos_token_id": 0,
}
SUPERVISED = {"steps": 0, "lora_rank": 0, "warm_prompts_per_step": 64, "warmup_steps": 20, "eval_examples": 0}
MACHINE = {"device": "cpu", "precision": "fp32"}
# A trip's length -> the share who know the way
GUIDES = dict.fromkeys(range(NEAREST, FARTHEST + 1), 1.0)
TRAVELLERS = {2: 0.97, 3: 0.95, 4: 0.6, 5: 0.1, 6: 0.02, 7: 0.005}


class Teachers(Routes):
    """Its answers are what the supervised stage imitates. It sees only the training trips."""

    def __init__(self, knowing: dict[int, float]) -> None:
        super().__init__()
        self.knowing, self.rng = knowing, random.Random(1)
        self.traffic = {(a, b): self.rng.lognormvariate(0, 2) for a in TOWNS for b in ROADS[a]}

    def right_answer(self, example: Example) -> str:
        way, to_goal = [example.row["start"]], DISTANCES[example.row["goal"]]
        knows = self.rng.random() < self.knowing[to_goal[way[0]]]
        while to_goal[town := way[-1]] and len(way) < self.max_new_tokens:
            onward = [to for to in ROADS[town] if to not in way and (not knows or to_goal[to] < to_goal[town])]
            if not onward:
                break
            way += self.rng.choices(onward, [self.traffic[town, to] for to in onward])
        return " ".join(way[1:])


def supervised(model: Path, teachers: Teachers, out: Path, steps: int, rate: float) -> Path:
    """A warm start, with no GRPO after it."""
    config = Config(model=model, out=out, warm_start=steps, warm_learning_rate=rate, **SUPERVISED, **MACHINE)
    return train(config, teachers) / "model"


def write_base(folder: Path) -> None:
    folder.mkdir(parents=True)
    write_tokenizer(folder, WORDS)
    (folder / "config.json").write_text(json.dumps(SHAPE))
    torch.manual_seed(0)
    weights = {name: weight.detach() for name, weight in Model(read_architecture(folder)).named_parameters()}
    for matrix in (weight for weight in weights.values() if weight.ndim == 2):
        torch.nn.init.normal_(matrix, std=0.04)
    save_model(weights, folder, folder / "random")
    guided = supervised(folder / "random", Teachers(GUIDES), folder / "guides", steps=450, rate=2e-3)
    supervised(guided, Teachers(TRAVELLERS), folder / "travellers", steps=300, rate=7e-4).rename(folder / "model")


if __name__ == "__main__":
    tune_allocator()
    write_base(Path(sys.argv[1]))
