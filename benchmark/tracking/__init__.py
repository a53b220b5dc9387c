"""Logging cells to Weights & Biases."""
