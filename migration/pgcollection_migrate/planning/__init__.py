"""Decide what becomes of each read and each call, without touching any text."""
