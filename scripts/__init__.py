"""The maintainers' scripts. They are not installed: run them from a clone, with `python -m scripts.FOLDER.NAME`."""
