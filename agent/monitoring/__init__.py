"""What a run shows: the terminal, TensorBoard, figures and its summary."""
