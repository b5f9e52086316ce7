"""What each rank holds of each weight, from the model's own description."""
