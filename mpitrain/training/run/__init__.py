"""The run directory: checkpoints, lease and logs."""
