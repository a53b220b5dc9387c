"""Paired differences between methods, their intervals and their verdicts."""
