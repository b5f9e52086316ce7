"""The rules. Each file of this package is loaded, so none needs registering."""
