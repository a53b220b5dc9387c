"""Datasets, their images, and the settings that hide their labels. Nothing here imports torch."""
