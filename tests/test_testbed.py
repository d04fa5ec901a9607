"""The testbed's task and its command. Its figures come from `python -m benchmarks.testbed --table`."""

import random

import pytest
from helpers import lines

from benchmarks.testbed import __main__ as testbed
from benchmarks.testbed import base, routes, trials
from minigrpo import Config, UserError, cli


def test_a_way_is_right_if_it_follows_roads_to_the_goal_and_a_shorter_one_earns_more():
    start, goal = next((a, b) for a in routes.TOWNS for b in routes.TOWNS if routes.DISTANCES[a][b] == 4)
    way = routes.shortest(start, goal)
    answers = [way, [way[0], start, *way], way[1:], way[:-1], [], ["to", *way]]
    scores = [routes.judge(start, goal, answer) for answer in answers]
    assert [score.reward for score in scores] == pytest.approx([1, (2 + 4 / 6) / 3, 0, 1 / 3, 0, 0])
    assert [score.right for score in scores] == [True, True, False, False, False, False]


def test_the_task_passes_its_audit_and_no_held_out_trip_is_taught(commands):
    assert commands.eval("--task", routes.__file__, "--audit").status == 0
    train, validation, test = ({e.text for e in split} for split in base.Teachers(base.GUIDES).splits().values())
    assert len(train | validation | test) == len(train) + 200 + 500


def test_guides_take_a_shortest_way_and_travellers_lose_the_longer_ones():
    examples = random.Random(0).choices(routes.Routes(Config()).splits()["train"], k=500)
    for knowing, least, most in [(base.GUIDES, 1, 1), (base.TRAVELLERS, 0.5, 0.75)]:
        teachers = base.Teachers(knowing)
        scores = teachers.score(examples, list(map(teachers.right_answer, examples)))
        assert least <= sum(score.reward for score in scores) / 500 <= most


@pytest.fixture
def commands_run(monkeypatch):
    """The testbed at a fraction of its size, in this process. Gives the commands that it would have started."""
    started, supervised = [], base.supervised

    def python(what, arguments, quiet=True):
        started.append(arguments := list(map(str, arguments)))
        if arguments[0] == "-m":
            base.write_base(base.Path(arguments[-1]))
        elif cli.train_command([*arguments[1:], "--steps=1", "--prompts-per-step=2", "--eval-examples=4"]):
            raise UserError(what)

    monkeypatch.setattr(trials, "python", python)
    monkeypatch.setattr(base, "supervised", lambda *given, steps, rate: supervised(*given, 1, rate))
    monkeypatch.setattr(testbed, "SWEEP", (1, 3))
    monkeypatch.setattr(testbed, "SWEEP_SEEDS", (9,))
    return started


def test_one_command_gives_a_verdict_and_the_next_reuses_the_base_and_plain_grpo(commands_run, tmp_path, capsys):
    usual = ["--seeds", "2", "--jobs", "1", "--out", str(tmp_path)]
    testbed.main([*usual, "--", "--beta", "0", "--seed", "5"])
    assert "--beta 0 --seed 5 and plain GRPO differ by no more than" in capsys.readouterr().out
    seeds = [command[command.index("--out") - 1] for command in commands_run[1:]]
    assert sorted(seeds) == ["0", "1", "5", "6"]

    commands_run.clear()
    testbed.main(["--sweep", *usual, "--", "--learning-rate", "1e-5"])
    assert [command[-3] for command in commands_run] == ["9", "9", "1", "0"]  # a rate that was given is not swept
    (run,) = tmp_path.glob("learning-rate*/rate-1e-05-seed-0")
    assert lines(run / "metrics.jsonl")[0]["learning_rate"] == pytest.approx(1e-5 / 5)  # the first of the warm-up


def test_a_script_that_fails_is_named_with_its_last_words(tmp_path):
    (script := tmp_path / "idea.py").write_text("import benchmarks.testbed.routes\n1 / 0")
    with pytest.raises(UserError, match=r"(?s)mine, seed 3, failed.*ZeroDivisionError"):
        trials.Trial(trials.Arm("mine", script), 1e-4, 3, tmp_path).run(tmp_path)
