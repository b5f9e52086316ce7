"""Grids as values. Nothing in this package imports torch or Megatron."""
