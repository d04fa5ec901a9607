"""Makes a checkout's rewards/ folder importable as `minigrpo.rewards`, which is where a wheel installs it."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "rewards")]
