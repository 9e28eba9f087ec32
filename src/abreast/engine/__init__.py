"""Replicas, and the one training loop that they run."""
