"""How names are matched. Apart from the registries, so that reports need not import mmengine for it."""


def normalise(name: str) -> str:
    """Names match in any case, and with `_` for `-`."""
    return name.strip().lower().replace("_", "-")
