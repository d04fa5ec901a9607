"""What a script brings to a run: its optimiser, state and options, and the record of its code."""

import json
import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, lines, outcome, recorded
from safetensors.torch import load_file
from toy import Letters

from minigrpo import UserError, cli, train
from minigrpo.evidence import source
from minigrpo.evidence.pooling import pooled
from minigrpo.evidence.source import described
from minigrpo.task.functions import RewardFunctions
from minigrpo.task.user_code import import_file
from minigrpo.trainer import sample_and_score


def two_rates(weights, rate):
    return torch.optim.NAdam([{"params": weights[:1], "lr": 3 * rate}, {"params": weights[1:]}], rate)


class Counting(torch.optim.SGD):
    """It keeps a plain number in its group, as optimisers that tune their own rate do."""

    def step(self):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        group["lr"] *= group["count"]
        super().step()


@pytest.mark.parametrize(("optimizer", "more"), [(Counting, {}), (two_rates, {"warm_start": 1, "lora_rank": 2})])
def test_an_optimiser_of_your_own_resumes_exactly(config, tmp_path, optimizer, more):
    short = partial(config, task=ROOT / "tests" / "rare.py", warmup_steps=3, **more)
    straight = train(short(steps=3, out=tmp_path / "straight"), optimizer=optimizer)
    run = train(short(steps=2, save_every=1), optimizer=optimizer)
    assert outcome(train(short(steps=3), optimizer=optimizer, resume=True)) == outcome(straight)
    (own,) = (run / "checkpoint").glob("own-*")
    own.write_bytes(own.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"own-3\.pt is damaged"):
        train(short(steps=4), optimizer=optimizer, resume=True)


def test_the_schedule_scales_each_of_an_optimisers_rates(config):
    made = []
    short = config(steps=1, warmup_steps=4, learning_rate=0.01)
    train(short, optimizer=lambda weights, rate: made.append(two_rates(weights, rate)) or made[-1])
    assert [group["lr"] for group in made[-1].param_groups] == pytest.approx([0.0075, 0.0025])


def test_a_state_is_saved_as_the_last_whole_step_left_it(config, monkeypatch):
    state, mended = {"steps": []}, []

    def collect(setup, trainer, step):
        state["steps"].append(step)
        return [] if step == 3 and not mended else sample_and_score(trainer, step)

    with pytest.raises(UserError, match="saved after step 2"):
        train(config(), collect=collect, state=state)
    mended.append(True)
    train(config(), collect=collect, state=state, resume=True)
    assert state == {"steps": [1, 2, 3, 4]}
    with pytest.raises(UserError, match="its own `state=`"):
        train(config(), collect=collect, resume=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="with 1 of them"):
        train(config(), collect=collect, state=state, resume=True)


def test_a_state_that_cannot_be_saved_is_refused_at_once(config, tmp_path):
    with pytest.raises(UserError, match="pickle cannot save"):
        train(config(), state={"rule": lambda: 0})
    assert not (tmp_path / "run").exists()


def noisy(rewards):
    return rewards * random.random() + np.random.rand() + torch.rand(rewards.shape)


def test_a_script_that_draws_from_the_global_generators_resumes_exactly(config, tmp_path):
    train(config(steps=1), advantages=noisy)
    straight = train(config(steps=2, out=tmp_path / "straight"), advantages=noisy)
    assert outcome(train(config(steps=2), advantages=noisy, resume=True)) == outcome(straight)


def test_a_scripts_options_are_flags_that_the_run_records_and_keeps(commands, config, capsys, tmp_path):
    def run(*flags):
        seen = {}
        script = {"advantages": lambda rewards: seen.update(options) or rewards, "options": options}
        return cli.train_command(list(map(str, flags)), **script), seen

    options = {"bonus": 0.5, "twice": False, "kind": "a"}
    out, wanted = tmp_path / "run", {"bonus": 2.0, "twice": True, "kind": "a"}
    usual = [
        f"--{key}={value}".replace("_", "-", key.count("_"))
        for key, value in vars(config(steps=1)).items()
        if value not in (None, {})
    ]
    assert run(*usual, "--bonus", 2, "--twice") == (0, wanted) and recorded(out)["options"] == wanted
    assert run("--resume", out, "--steps", 2) == (0, wanted) and options["bonus"] == 0.5
    assert run("--resume", out, "--bonus", 3)[0] == 2 and "cannot change --options" in capsys.readouterr().err
    assert run(*usual, "--bonus", "much")[0] == 2 and "--bonus must be a number" in capsys.readouterr().err
    assert "belongs to a script" in commands.train("--config", out / "config.yaml").err
    assert cli.train_command([], options={"beta": 1}) == 2 and "rename it" in capsys.readouterr().err


IDEA = """
KEY = "sk-secret"
def idea(rewards, power=1):
    return 2.0 * rewards**power
"""


def idea(tmp_path, old="", new=""):
    path = tmp_path / f"idea_{len(list(tmp_path.glob('*.py')))}.py"
    assert old in IDEA
    path.write_text(IDEA.replace(old, new))
    return import_file(path).idea


def test_a_function_is_known_by_its_file_its_line_and_the_values_bound_to_it(tmp_path):
    first = idea(tmp_path)
    others = [idea(tmp_path, "2.0", "2.5"), partial(first, power=2), partial(first, power=3), eval("lambda: 0")]
    assert described(first) == described(idea(tmp_path)) and "secret" not in str(described(first))
    assert len({described(function)["digest"] for function in [first, *others, eval("lambda: 1")]}) == 6


def test_a_resume_with_a_changed_script_warns_and_one_with_another_part_is_refused(config, tmp_path, capsys):
    train(config(steps=1), advantages=idea(tmp_path))
    train(config(steps=2), advantages=idea(tmp_path, "2.0", "2.5"), resume=True)
    assert "the script changed after step 1" in capsys.readouterr().err
    with pytest.raises(UserError, match="began with no `optimizer=`"):
        train(config(), advantages=idea(tmp_path), optimizer=Counting, resume=True)
    assert len(lines(train(config(), advantages=idea(tmp_path), resume=True) / "metrics.jsonl")) == 4


@pytest.fixture
def edit_core(monkeypatch):
    def edit():
        monkeypatch.setitem(source.CORE, "sampler.py", source.CORE["sampler.py"].replace("== 0", "<= 0"))

    return edit


def test_a_resume_after_an_edit_to_the_reward_or_the_core_says_so_and_goes_on(commands, config, tmp_path, edit_core):
    task = shutil.copy(ROOT / "tests" / "toy.py", tmp_path / "mended.py")
    run = train(config(task=task, steps=1))
    assert "warning" not in commands.train("--resume", run, "--steps", 2).err
    task.write_text(task.read_text().replace("> 0.8", "> 0.75"))
    edit_core()
    assert "minigrpo, the reward changed after step 2" in commands.train("--resume", run, "--steps", 3).err
    first, second = json.loads((run / "source.json").read_text())
    assert (first["step"], second["step"]) == (1, 3) and first["reward"] != second["reward"]
    assert first["core"]["sampler.py"] == (ROOT / "minigrpo" / "sampler.py").read_text()


def test_runs_are_pooled_only_if_the_same_code_made_them(config, tmp_path, edit_core):
    def run(seed, label=None, **script):
        return train(config(steps=1, seed=seed, label=label, eval_examples=1, out=tmp_path / str(seed)), **script)

    runs = [run(0), run(1), run(2, "named"), run(3, advantages=idea(tmp_path)), run(4, advantages=idea(tmp_path))]
    runs.append(run(5, advantages=idea(tmp_path, "2.0", "2.5")))
    edit_core()
    runs.append(run(6))
    pools = pooled(runs)
    assert [[run.seed for run in pool] for pool in pools.values()] == [[0, 1], [2], [3, 4], [5], [6]]
    assert list(pools)[1] == "named" and list(pooled([runs[0], runs[3]])) == ["own=default", "own=idea"]


def test_runs_are_not_ranked_by_rewards_that_were_written_differently(commands, config, tmp_path):
    def run(name, function):
        short = config(task=None, data=[{"prompt": "a"}], eval_data=[{"prompt": "b"}], steps=1, eval_examples=1)
        return train(replace(short, out=tmp_path / name), RewardFunctions(short, function))

    once = run("once", lambda completions, **_: [1.0] * len(completions))
    twice = run("twice", lambda completions, **_: [2.0] * len(completions))
    assert "not ranked" in commands.eval(once, twice, "--out", tmp_path).out


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ({"advantages": lambda rewards: rewards.mean(-1)}, "rewards' shape"),
        ({"loss": lambda tokens, *_: -tokens.policy}, "whether it was clipped"),
        ({"loss": lambda tokens, *_: (-tokens.policy.sum(-1), tokens.mask)}, "each token's loss"),
    ],
)
def test_a_function_that_returns_the_wrong_form_is_told_the_right_one(config, script, named):
    with pytest.raises(UserError, match=named):
        train(config(), **script)


def test_a_setting_that_is_no_longer_known_breaks_no_comparison(commands, config, tmp_path):
    short = config(steps=1, eval_examples=2)
    runs = [train(replace(short, seed=seed, out=tmp_path / str(seed))) for seed in range(3)]
    for run, new in zip(runs[1:], ["weight_decay: 0.0\n", "weight_decay: 0.0\nstratified: true\n"], strict=True):
        (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("weight_decay: 0.0\n", new))
    assert {name: len(pool) for name, pool in pooled(runs).items()} == {"stratified=default": 2, "stratified=True": 1}
    result = commands.eval(*runs, "--out", tmp_path)
    assert result.status == 0 and "not ranked" not in result.out


def test_a_run_ends_at_its_limit_of_sampled_tokens_and_is_pooled_whatever_its_steps(config, tmp_path):
    run = train(config(steps=1, max_sampled_tokens=400, eval_examples=1))
    train(config(steps=50, max_sampled_tokens=400, eval_examples=1), resume=True)
    tokens = [line["sampled_tokens"] for line in lines(run / "metrics.jsonl")]
    assert sum(tokens[:-1]) < 400 <= sum(tokens) and (run / "eval.json").exists()
    assert tokens == [32 * line["completion_length"] for line in lines(run / "metrics.jsonl")]
    assert pooled([run]).popitem()[1][0].settings.get("steps") is None


def test_an_optimiser_of_your_own_trains_both_matrices_and_is_recorded_and_named(config, capsys):
    def adapters(run):
        return load_file(run / "checkpoint" / "state.safetensors")

    settings = {"recipe": None, "lora_rank": 2, "steps": 2, "learning_rate": 0.1}
    usual, own = train(config(**settings)), train(config(**settings, out=config().out + "-own"), optimizer=Counting)
    assert all(not torch.equal(weight, adapters(usual)[name]) for name, weight in adapters(own).items())
    assert [recorded(run)["update_rule"] for run in (usual, own)] == ["whitened", "script"]
    said = capsys.readouterr().err
    assert "optimizer: whitened" in said and "optimizer: the script's Counting" in said and "KL: summed" in said


def test_a_scripts_options_hold_from_building_its_optimiser_to_the_end_of_the_evaluation(config):
    options, seen = {"momentum": 0.0}, set()

    class Reading(Letters):
        def score(self, examples, completions):
            seen.add((examples[0].text.split()[0], options["momentum"]))
            return super().score(examples, completions)

    def optimizer(weights, rate):
        seen.add(("optimizer", options["momentum"]))
        return torch.optim.SGD(weights, rate)

    train(config(steps=1, eval_examples=1, options={"momentum": 0.9}), Reading(), optimizer=optimizer, options=options)
    assert seen == {("optimizer", 0.9), ("train", 0.9), ("test", 0.9)} and options == {"momentum": 0.0}
