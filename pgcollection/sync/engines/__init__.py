"""Inference engines as the targets of a sync."""
