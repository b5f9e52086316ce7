"""Turn a plan into text edits."""
