"""`compare`: runs that differ in a few settings, on paired seeds."""
