"""Megatron process groups as values."""

__version__ = "0.1.0"
