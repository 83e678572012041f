"""Recurrent cores: `next state = core(state, inputs)`. Nothing here knows of reinforcement learning."""
