"""The testbed's task: name the towns on a way from one town to another.

    prompt      c3 to e5
    completion  c4 d4 d5 e5

There is one map, a maze with some loops, which the model has to know by heart. Any way along its roads is right, and a
shorter one earns more.
"""

import random
from collections import deque
from itertools import combinations, pairwise
from math import dist

from minigrpo import Example, Probes, Score, Task

TOWNS = {f"{letter}{y + 1}": (x, y) for x, letter in enumerate("abcdefg") for y in range(7)}
LOOPS = 12  # roads beyond those that join all the towns
NEAREST, FARTHEST = 2, 7  # the shortest way of a trip has so many roads
TEST, VALIDATION = 500, 200  # trips; the others are for training

Roads = dict[str, list[str]]  # a town -> its neighbours


def distances(roads: Roads, start: str) -> dict[str, int]:
    """The fewest roads to each town that can be reached."""
    found, queue = {start: 0}, deque([start])
    while queue:
        town = queue.popleft()
        for neighbour in roads[town]:
            if neighbour not in found:
                found[neighbour] = found[town] + 1
                queue.append(neighbour)
    return found


def maze() -> Roads:
    adjacent = [(a, b) for a, b in combinations(TOWNS, 2) if dist(TOWNS[a], TOWNS[b]) == 1]
    random.Random(0).shuffle(adjacent)
    roads: Roads = {town: [] for town in TOWNS}
    spare = []
    for a, b in adjacent:
        if b in distances(roads, a):
            spare.append((a, b))
        else:
            roads[a].append(b)
            roads[b].append(a)
    for a, b in spare[:LOOPS]:
        roads[a].append(b)
        roads[b].append(a)
    return roads


ROADS = maze()
DISTANCES = {town: distances(ROADS, town) for town in TOWNS}


def shortest(start: str, goal: str) -> list[str]:
    way = [start]
    while way[-1] != goal:
        way.append(min(ROADS[way[-1]], key=DISTANCES[goal].__getitem__))
    return way[1:]


class Routes(Task):
    max_new_tokens = 10
    cpu_prompts_per_step = 16
    learning_rate = 3e-4
    recipe = {  # the paper's objective and AdamW, on all weights
        "lora_rank": 0,
        "kl": "sampled",
        "beta": 0.04,
        "skip_flat_groups": False,
        "schedule": "constant",
        "warmup_steps": 5,
        "steps": 1000,
        "max_sampled_tokens": 40_000,
        "token_budget": 4096,
        "eval_examples": TEST,
        "general": "none",
    }

    def splits(self) -> dict[str, list[Example]]:
        trips = [(a, b) for a in TOWNS for b in TOWNS if NEAREST <= DISTANCES[a][b] <= FARTHEST]
        random.Random(0).shuffle(trips)
        examples = [Example(f"{start} to {goal}", {"start": start, "goal": goal}) for start, goal in trips]
        held_out = TEST + VALIDATION
        return {"train": examples[held_out:], "validation": examples[TEST:held_out], "test": examples[:TEST]}

    def score(self, examples: list[Example], completions: list[str]) -> list[Score]:
        return [
            judge(e.row["start"], e.row["goal"], text.split()) for e, text in zip(examples, completions, strict=True)
        ]

    def probes(self, example: Example) -> Probes:
        way = shortest(example.row["start"], example.row["goal"])
        return Probes(" ".join(way), near_misses=[" ".join(way[:-1])], cheats=[example.row["goal"]])


def judge(start: str, goal: str, way: list[str]) -> Score:
    """A third of the reward is for keeping to the roads, a third for arriving, and a third for the way's length.

    The first is like a real task's points for form. Without them, a reward needs no baseline: 0 is already a good one.
    """
    for town, following in pairwise([start, *way]):
        if following not in ROADS[town]:
            return Score(0.0, "wrong", f"there is no road from {town} to {following}")
    if way[-1:] != [goal]:
        return Score(bool(way) / 3, "wrong", f"it does not end in {goal}")
    return Score((2 + DISTANCES[start][goal] / len(way)) / 3, "correct")
