"""The checkpoints of Orbax and flax. Only reading Orbax's needs Orbax, and nothing needs flax."""
