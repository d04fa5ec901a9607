"""In a checkout, this makes the folder rewards/ importable as `minigrpo.rewards`. A wheel has the folder itself."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "rewards")]
