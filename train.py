"""Train a model with GRPO: `python train.py --task sql`. The loop is in minigrpo/trainer.py."""

from minigrpo.cli import train_command

if __name__ == "__main__":
    raise SystemExit(train_command())
