"""The stored formats: run and sweep folders, checkpoints and clients' state."""
