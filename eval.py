"""Evaluate a run, a model or a reward: `python eval.py RUN_DIR`."""

from minigrpo.cli import eval_command

if __name__ == "__main__":
    raise SystemExit(eval_command())
