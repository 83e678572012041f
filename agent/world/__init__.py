"""The world model: what the agent sees, remembers and predicts."""
