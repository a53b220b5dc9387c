"""The commands, one file each, which cli.py lists. The maintainers' scripts are in maintenance/ and speed/."""
