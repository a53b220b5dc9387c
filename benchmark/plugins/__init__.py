"""What methods, datasets and settings share: registration, discovery, and the identity of their code."""
