"""What the studies have in common: worker processes, statistics, figures and pages."""
