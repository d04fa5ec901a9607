"""What joins the core to a task and a machine: `Setup`, devices, memory, files and exports."""
