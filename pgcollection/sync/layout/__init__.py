"""What each rank holds of each weight. Only `modules` imports torch."""
