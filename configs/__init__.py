"""YAML presets, each holding only what differs from the defaults."""
