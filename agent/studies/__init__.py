"""Experiments of many runs, with their statistics and reports."""
