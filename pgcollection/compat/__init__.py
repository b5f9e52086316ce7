"""The only code that knows a torch or Megatron version, or touches their private names."""
