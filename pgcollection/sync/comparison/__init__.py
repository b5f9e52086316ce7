"""Whether two models compute the same, given the same tensors.

A Megatron model and a config are each read into a dict of settings, in the terms of `config_keys`.
A setting that one side cannot tell is absent there, and is not compared.
"""
