"""What every other layer uses: errors, the task, messages, files and random streams."""
