"""Sending a run's curves to MLflow or to Weights & Biases."""
