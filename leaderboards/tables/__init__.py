"""Building tables and their captions, whatever format they are then written in."""
