"""What a task is, how one is found, its data files, and the checks on its scores. Nothing here needs torch."""

from .contract import Answer, Completion, Example, Probes, Prompt, Score, Task

__all__ = ["Answer", "Completion", "Example", "Probes", "Prompt", "Score", "Task"]
