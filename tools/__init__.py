"""The commands, one file each, which cli.py lists."""
