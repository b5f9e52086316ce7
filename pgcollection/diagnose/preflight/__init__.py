"""Run a script's ranks one by one, with no communication, and analyse their calls."""
