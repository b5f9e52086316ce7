"""A small trainer that takes every group from Megatron's globals, as most do today.

It is the subject of docs/migrating.md, so leave its reads as they are.
"""
