"""Logged episodes, read into rows of the replay."""
