"""Runs and their checkpoints: saving, changing, deleting and finding them."""
