"""What surrounds the training loop: a run's settings, its folder, saving and resuming, and the commands of eval.py."""

from pathlib import Path

# A wheel has train.py in this folder. In a checkout, this makes the one at the top importable by the same name.
if not Path(__file__).with_name("train.py").exists():
    __path__.append(str(Path(__file__).resolve().parents[2]))
