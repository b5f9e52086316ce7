"""Running stock Megatron, which reads its globals, on a collection."""
