"""The layers of settings: defaults < task < --recipe < file < flags."""

import shlex
import shutil
from contextlib import nullcontext

import pytest
import yaml
from helpers import CASES, ROOT
from pretend_cuda import pretend_cuda

from minigrpo import UserError
from minigrpo.config import DEFAULTS
from minigrpo.evidence.record import EARLIER
from minigrpo.run import prepare

TASKS = {
    "child": "from minigrpo.rewards import sql\nclass Child(sql.SqlTask): pass",
    "plain": "import minigrpo\nclass Plain(minigrpo.Task): answer_opening, stop_text = '<a>', '</a>'",
    "groups": "import minigrpo\nclass Groups(minigrpo.Task):\n    recipe = {'beta': 0.1, 'rollouts_per_prompt': 32,"
    " 'algorithm': 'dapo', 'clip_low': 0.1, 'reward': {'a': 1}, 'learning_rate': 1e-4}",
    "late": "import minigrpo\nclass Late(minigrpo.Task):\n    max_new_tokens = property(lambda self: 7)\n"
    "    def __init__(self, config): self.learning_rate = 0.5",
}
FILES = {
    "experiment": (CASES / "experiment.yaml").read_text(),
    "rankless": (CASES / "experiment.yaml").read_text().replace("lora_rank: 0\n", ""),
    "spider": (ROOT / "examples" / "spider.yaml").read_text(),
    "schema": '{"type": "object"}',
    "typed": "task: sql\ntemplate_arguments: {}\ntoken_budget: 99\ntrackers: []",
    "pinned": "task: sql\nclip_high: 0.3\nrevision: abc\nstop_text: ;\nprecision: bf16\nreward: {design: partial}",
    "long": yaml.safe_dump({key: value for key, value in DEFAULTS.items() if key not in EARLIER} | {"task": "sql"}),
}
TUNED = {"lora_rank": 32, "update_rule": "whitened", "learning_rate": 1.2e-4, "warm_learning_rate": 2e-4}
TUNED |= {"kl": "summed", "beta": 0.06, "skip_flat_groups": True, "schedule": "linear", "warmup_steps": 2}
SQL = TUNED | {"answer_opening": "```sql\n", "stop_text": "```", "steps": 64}
ADAMW = {"update_rule": "adamw", "learning_rate": 2e-5, "warm_learning_rate": 4e-4}
ALL_WEIGHTS = {"lora_rank": 0, "update_rule": "adamw", "learning_rate": 6e-7, "warm_learning_rate": 2e-5}
PAPER = ADAMW | {"kl": "sampled", "beta": 0.04, "skip_flat_groups": False, "schedule": "constant", "warmup_steps": 0}

TABLE = {
    # the defaults, the machine and the algorithm
    "--task plain.py": TUNED | {"token_budget": 640, "prompts_per_step": 4},
    "--task plain.py --device cuda": {"token_budget": 8192, "prompts_per_step": 16},
    "--task plain.py --algorithm dapo": {"clip_low": 0.2, "clip_high": 0.28},
    # the task
    "--task sql": SQL,
    "--task child.py": SQL,
    "--task json": TUNED | {"learning_rate": 2e-4, "token_budget": 1400, "prompts_per_step": 8, "max_new_tokens": 64},
    "--task json --device cuda": {"token_budget": 8192, "prompts_per_step": 16, "learning_rate": 2e-4},
    "--task json --seed 1": {"algorithm": "tail", "rollouts_per_prompt": 32, "warm_start": 0},
    "--task json --reward schema=schema.yaml": {"rollouts_per_prompt": 8, "lora_rank": 32},
    "--task groups.py": {
        "beta": 0.1,
        "rollouts_per_prompt": 32,
        "clip_low": 0.1,
        "clip_high": 0.28,
        "learning_rate": 1e-4,
    },
    "--task late.py": {"max_new_tokens": 7, "learning_rate": 0.5, "lora_rank": 0, "update_rule": "adamw"},
    # the recipe over the task
    "--task sql --recipe paper": SQL | PAPER,
    "--task json --recipe paper": PAPER | {"algorithm": "grpo", "rollouts_per_prompt": 32},
    "--task sql --recipe paper --lora-rank 0 --beta 0.1": SQL | PAPER | ALL_WEIGHTS | {"beta": 0.1},
    # flags over the task
    "--task sql --learning-rate 4e-6": SQL | {"learning_rate": 4e-6},
    "--task sql --learning-rate 3e-6": "far below",
    "--task plain.py --learning-rate 1e-6": "far below",
    "--task sql --learning-rate 3e-6 --lora-rank 8": SQL | {"learning_rate": 3e-6, "lora_rank": 8},
    "--task sql --update-rule adamw": SQL | ADAMW,
    "--task sql --lora-rank 0": SQL | ALL_WEIGHTS,
    "--task sql --lora-rank 0 --precision bf16": {"learning_rate": 3e-6},
    "--task sql --answer-opening SELECT": {"answer_opening": "SELECT", "stop_text": ""},
    "--task plain.py --answer-opening x": {"stop_text": ""},
    "--task late.py --lora-rank 8": TUNED | {"lora_rank": 8},
    "--task groups.py --lora-rank 0": {"learning_rate": 3e-6, "beta": 0.1},
    "--task groups.py --algorithm grpo --reward b=2": {"clip_low": 0.1, "clip_high": 0.2, "reward": {"a": 1, "b": 2}},
    # a typed file, and flags over it
    "--config experiment.yaml --steps 20": {"task": "json", "lora_rank": 0, "learning_rate": 1e-6, "steps": 20},
    "--config experiment.yaml --lora-rank 8": {"learning_rate": 1e-6, "max_new_tokens": 160},
    "--config rankless.yaml": "far below",
    "--config rankless.yaml --lora-rank 0": {"lora_rank": 0, "learning_rate": 1e-6},
    "--config spider.yaml --reward cost=steps": {"reward": {"design": "partial", "cost": "steps"}},
    "--config typed.yaml": SQL | {"token_budget": 99},
    "--config long.yaml": TUNED,
    "--config pinned.yaml --algorithm cispo --model m": {"clip_high": 0.3, "revision": "abc"},
    "--config pinned.yaml --task child.py --answer-opening x": {"stop_text": ";", "reward": {"design": "partial"}},
    "--config pinned.yaml --device cuda": {"precision": "bf16"},
    # an earlier release's run, and flags over it
    "--config stored/config.yaml": {"lora_rank": 2, "update_rule": "adamw", "kl": "sampled", "learning_rate": 0.01},
    "--config stored/config.yaml --device cuda": {"token_budget": 8192, "prompts_per_step": 2},
    "--config stored/config.yaml --task json": "another task",
    "--config stored/config.yaml --lora-rank 0": "give --learning-rate too",
    "--config stored/config.yaml --algorithm dapo": {"clip_high": 0.28},
}


@pytest.mark.parametrize("flags", TABLE)
def test_the_command_resolves_these_flags_so(commands, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    for suffix, texts in {"py": TASKS, "yaml": FILES}.items():
        for name, text in texts.items():
            (tmp_path / f"{name}.{suffix}").write_text(text)
    shutil.copytree(ROOT / "tests" / "released" / "4c49053" / "run", "stored")
    resolved, refuse = [], prepare.refuse_doubtful_rate

    def and_no_further(config, derived):
        refuse(config, derived)
        resolved.append(config)
        raise UserError("resolved")

    monkeypatch.setattr(prepare, "refuse_doubtful_rate", and_no_further)
    monkeypatch.setattr("minigrpo.backend.device.best_precision", lambda device: "fp32")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pretend_cuda() if "cuda" in flags else nullcontext():
        said = commands.train(*shlex.split(flags)).err
    if isinstance(expected := TABLE[flags], str):
        assert expected in said and not resolved
    else:
        assert resolved, said
        assert {key: getattr(resolved[0], key) for key in expected} == expected
