"""From scored pairs to networks."""
