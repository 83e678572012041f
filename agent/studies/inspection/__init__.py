"""`inspect`: one trained agent's model, held against fresh episodes."""
