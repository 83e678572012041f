"""The stability study: the gated transition as a one-step model of a small plant, with no agent."""
