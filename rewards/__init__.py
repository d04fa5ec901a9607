"""The tasks that ship with minigrpo. A module here named NAME is `--task NAME`."""
