"""What a run keeps: its replay, in memory and on disk, and its checkpoints."""
