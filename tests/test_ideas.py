"""The examples that change the algorithm, each run as a user runs it."""

import runpy
import sys
from statistics import fmean

import pytest
import torch
from helpers import ROOT, lines, outcome

from examples import maxrl
from minigrpo.optimizer import Optimizer

SCRIPTS = sorted(path.stem for path in (ROOT / "examples").glob("*.py") if "train_command(" in path.read_text())
FLAGS = {"replay": ["--delay", 1]}


@pytest.fixture(scope="module")
def script(tiny):
    """Runs one with no memory of the last time, as a new process would."""

    def run(name, *flags, resume=False):
        path = ROOT / "train.py" if name == "plain" else ROOT / "examples" / f"{name}.py"
        usual = ["--task", ROOT / "tests" / "rare.py", "--model", tiny, "--eval-examples", 0, "--device", "cpu"]
        usual += ["--precision", "fp32", "--warmup-steps", 0, *FLAGS.get(name, [])]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
            patch.setattr(sys, "argv", list(map(str, [path, *([] if resume else usual), *flags])))
            patch.setattr(sys, "orig_argv", [sys.executable, *sys.argv])
            runpy.run_path(str(path), run_name="__main__")

    return run


@pytest.fixture(scope="module")
def plain(script, tmp_path_factory):
    script("plain", "--steps", 2, "--out", out := tmp_path_factory.mktemp("plain"))
    return outcome(out)


def test_each_idea_is_short_and_names_its_paper():
    texts = [(ROOT / "examples" / f"{name}.py").read_text() for name in SCRIPTS if name != "sql_retry"]
    assert len(texts) >= 7 and all("arXiv" in text and text.count("\n") < 40 for text in texts)


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_acts_and_resumes_to_the_very_weights_of_an_unbroken_run(script, plain, tmp_path, name):
    script(name, "--steps", 2, "--out", tmp_path / "straight")
    script(name, "--steps", 1, "--out", tmp_path / "broken")
    script(name, "--resume", tmp_path / "broken", "--steps", 2, resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "straight")
    assert outcome(tmp_path / "straight")[2] != plain[2]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_examples_gradient_does_not_depend_on_the_token_budget(script, tmp_path, monkeypatch, name):
    seen, step = [], Optimizer.step

    def watched(self, share):
        seen.append(torch.cat([gradient.flatten() for gradient in self.gradients]))
        return step(self, 0)  # so that rounding cannot change the next step's completions

    monkeypatch.setattr(Optimizer, "step", watched)
    for budget in (2048, 48):
        script(name, "--steps", 2, "--token-budget", budget, "--out", tmp_path / str(budget))
    assert len(seen) == 4 and all(gradient.norm() > 0.01 for gradient in seen)
    torch.testing.assert_close(seen[2:], seen[:2], atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", ["right_answer", "redraw", "replay"])
def test_what_is_supplied_or_drawn_again_leaves_the_logged_accuracy_alone(script, tmp_path, name):
    for which in (name, "plain"):
        script(which, "--steps", 2, "--learning-rate", 0, "--out", tmp_path / which)
    (ours, samples, _), (theirs, *_) = outcome(tmp_path / name), outcome(tmp_path / "plain")
    for key in ("accuracy", "reward", "all_wrong_share"):
        assert [line[key] for line in ours] == [line[key] for line in theirs]
    assert fmean(line["reward"] for line in samples) != pytest.approx(fmean(line["reward"] for line in ours))
    assert any(line.get("supplied") for line in samples) == (name != "redraw")
    assert (ours[0]["sampled_tokens"] > theirs[0]["sampled_tokens"]) == (name == "redraw")


def test_maxrl_weighs_a_lone_success_by_its_rarity():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 0, torch.nan, torch.nan]])
    wanted = [[3, -1, -1, -1], [1 / 3, 1 / 3, 1 / 3, -1], [0, 0, 0, 0], [1, -1, 0, 0]]
    torch.testing.assert_close(maxrl.maxrl(rewards), torch.tensor(wanted))


def test_a_losss_own_measure_and_a_scripts_own_flag_reach_the_log(script, tmp_path):
    script("high_entropy", "--steps", 1, "--share", 0.5, "--out", tmp_path)
    assert lines(tmp_path / "metrics.jsonl")[0]["loss/kept"] == pytest.approx(0.5, abs=0.02)
