"""What a task is, how one is found, its data files, and the checks on its scores. Nothing here needs torch."""

from .contract import Answer, Completion, Example, Probes, Prompt, Score, Task, hold_out, is_prompt
from .loader import load_task, task_file
from .user_code import import_file

__all__ = ["Answer", "Completion", "Example", "Probes", "Prompt", "Score", "Task"]
__all__ += ["hold_out", "import_file", "is_prompt", "load_task", "task_file"]
