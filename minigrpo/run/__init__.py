"""Everything around the loop: preparing a run, its folder, saving and resuming, logs and warnings."""
