"""Measuring an agent: its return on fresh episodes, and the error of its imagination."""
