"""The loop: collecting, updating, and when to report."""
