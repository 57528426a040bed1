"""From a Python tree to a checkpoint, now or in the background."""
