"""What is settled and checked before a run writes anything."""
