"""Source -> index -> decode -> cache -> augment -> batch."""
