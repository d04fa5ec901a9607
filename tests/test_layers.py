"""The layers of settings: field's default < machine < algorithm < task < file < flags."""

import shlex
from contextlib import nullcontext

import pytest
import yaml
from helpers import CASES, ROOT
from pretend_cuda import pretend_cuda

from minigrpo import UserError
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
    "first": (ROOT / "tests" / "released" / "2a8ad31" / "run" / "config.yaml").read_text(),
    "stored": (ROOT / "tests" / "released" / "4c49053" / "run" / "config.yaml").read_text(),
}
FILES["first"] = yaml.safe_dump(yaml.safe_load(FILES["first"]) | {"task": "sql", "reward": {}})
FILES["stored"] = yaml.safe_dump(yaml.safe_load(FILES["stored"]) | {"lora_rank": 32})
SQL = {
    "lora_rank": 32,
    "schedule": "linear",
    "skip_flat_groups": True,
    "answer_opening": "```sql\n",
    "stop_text": "```",
}
ALL_WEIGHTS = {"lora_rank": 0, "schedule": "constant", "skip_flat_groups": False, "answer_opening": "", "stop_text": ""}
ALL_WEIGHTS |= {"kl": "sampled", "update_rule": "adamw", "learning_rate": 6e-7, "warm_learning_rate": 2e-5}
STORED_REWARD = {"design": "partial", "cost": "steps", "siblings": False, "slow_kinds": False}

TABLE = {
    # the machine and the algorithm
    "--task plain.py": {"lora_rank": 0, "learning_rate": 3e-6, "token_budget": 640, "prompts_per_step": 4},
    "--task plain.py --device cuda": {"token_budget": 8192, "prompts_per_step": 16},
    "--task plain.py --algorithm dapo": {"clip_low": 0.2, "clip_high": 0.28},
    # the task
    "--task sql": SQL
    | {"learning_rate": 1.2e-4, "warm_learning_rate": 2e-4, "kl": "summed", "update_rule": "whitened"},
    "--task child.py": SQL,
    "--task json": {"token_budget": 1400, "prompts_per_step": 8, "max_new_tokens": 64},
    "--task json --device cuda": {"token_budget": 8192, "prompts_per_step": 16, "learning_rate": 2e-4},
    "--task json --seed 1": {"algorithm": "tail", "rollouts_per_prompt": 32, "warm_start": 0},
    "--task json --reward schema=schema.yaml": {"rollouts_per_prompt": 8, "lora_rank": 32},
    "--task groups.py": {
        "beta": 0.1,
        "rollouts_per_prompt": 32,
        "clip_low": 0.1,
        "clip_high": 0.28,
        "learning_rate": 3e-6,
    },
    "--task late.py": {"max_new_tokens": 7, "learning_rate": 0.5},
    # flags over the task
    "--task sql --learning-rate 2e-5": SQL | {"learning_rate": 2e-5},
    "--task sql --learning-rate 4e-6": SQL | {"learning_rate": 4e-6},
    "--task sql --learning-rate 3e-6": "under a tenth",
    "--task sql --learning-rate 3e-6 --lora-rank 8": SQL | {"learning_rate": 3e-6, "lora_rank": 8},
    "--task sql --update-rule adamw": SQL | {"learning_rate": 2e-5, "warm_learning_rate": 4e-4},
    "--task sql --update-rule adamw --learning-rate 4e-5": SQL | {"learning_rate": 4e-5},
    "--task sql --lora-rank 0": ALL_WEIGHTS,
    "--task sql --lora-rank 0 --precision bf16": {"learning_rate": 3e-6},
    "--task sql --answer-opening SELECT": {"answer_opening": "SELECT", "stop_text": ""},
    "--task plain.py --answer-opening x": {"stop_text": ""},
    "--task plain.py --lora-rank 8": {"learning_rate": 2e-5, "stop_text": "</a>"},
    "--task groups.py --lora-rank 8 --beta 0.04": {"learning_rate": 1e-4, "beta": 0.04, "rollouts_per_prompt": 32},
    "--task groups.py --algorithm grpo --reward b=2": {"clip_low": 0.2, "clip_high": 0.2, "reward": {"a": 1, "b": 2}},
    # a typed file, and flags over it
    "--config experiment.yaml --steps 20": {"task": "json", "lora_rank": 0, "learning_rate": 1e-6, "steps": 20},
    "--config experiment.yaml --lora-rank 8": {"learning_rate": 2e-4, "max_new_tokens": 160},
    "--config rankless.yaml": "under a tenth",
    "--config rankless.yaml --lora-rank 0": {"lora_rank": 0, "learning_rate": 1e-6},
    "--config spider.yaml --lora-rank 8": {"warm_learning_rate": 2e-4},
    "--config spider.yaml --lora-rank 0": ALL_WEIGHTS | {"token_budget": 1600},
    "--config spider.yaml --reward cost=steps": {"reward": {"design": "partial", "siblings": False, "cost": "steps"}},
    "--config typed.yaml": SQL | {"token_budget": 99, "show_checks": True, "continue_chats": True},
    "--config pinned.yaml --algorithm grpo": {"clip_high": 0.3, "revision": "abc"},
    "--config pinned.yaml --algorithm cispo --model m": {"clip_high": 5, "revision": None},
    "--config pinned.yaml --task child.py --answer-opening x": {"stop_text": ";", "reward": {"design": "partial"}},
    "--config pinned.yaml --device cuda": {"precision": "bf16"},
    # a stored config, and flags over it
    "--config first.yaml": ALL_WEIGHTS | {"learning_rate": 0.01, "show_checks": False, "continue_chats": False},
    "--config stored.yaml": SQL | {"learning_rate": 0.01, "show_checks": True, "reward": STORED_REWARD},
    "--config stored.yaml --lora-rank 0": ALL_WEIGHTS | {"temperature": 1.3, "reward": {"design": "partial"}},
    "--config stored.yaml --answer-opening SELECT": {"stop_text": "", "learning_rate": 0.01},
    "--config stored.yaml --device cuda": {"token_budget": 8192, "prompts_per_step": 2},
    "--config stored.yaml --task json": {"answer_opening": "", "stop_text": "", "reward": {}, "prompts_per_topic": 1}
    | {"update_rule": "whitened", "learning_rate": 2e-4, "token_budget": 1400, "temperature": 1.3, "warm_start": 10},
    "--config stored.yaml --task plain.py": {"lora_rank": 0, "learning_rate": 3e-6, "answer_opening": "<a>"},
}


@pytest.mark.parametrize("flags", TABLE)
def test_the_command_resolves_these_flags_so(commands, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    for suffix, texts in {"py": TASKS, "yaml": FILES}.items():
        for name, text in texts.items():
            (tmp_path / f"{name}.{suffix}").write_text(text)
    resolved, configured = [], prepare.configured

    def and_no_further(*arguments, **options):
        resolved.append(configured(*arguments, **options).config)
        raise UserError("resolved")

    monkeypatch.setattr(prepare, "configured", and_no_further)
    monkeypatch.setattr(prepare, "best_precision", lambda device: "fp32")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pretend_cuda() if "cuda" in flags else nullcontext():
        said = commands.train(*shlex.split(flags)).err
    if isinstance(expected := TABLE[flags], str):
        assert expected in said and not resolved
    else:
        assert resolved, said
        assert {key: getattr(resolved[0], key) for key in expected} == expected
