"""Find reads of Megatron's global grid, and rewrite the callers."""
