"""Training on frames that are drawn meanwhile: renderer -> ring -> loader."""
