"""Python source as such: its bytes, scopes and control flow. Knows nothing of Megatron."""
