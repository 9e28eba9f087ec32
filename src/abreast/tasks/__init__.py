"""What a model is trained for: loss, metrics and the default recipe. Knows nothing of devices."""
