"""The method interface: a method declares what it needs, and the runner provides it."""

from typing import TYPE_CHECKING, Any

from .interface import Outputs, Report, Scan, stackable

if TYPE_CHECKING:
    from .registration import register_method

__all__ = ["Outputs", "Report", "Scan", "register_method", "stackable"]


def __getattr__(name: str) -> Any:
    """The decorator needs torch, and the registry must be importable without it."""
    if name != "register_method":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .registration import register_method

    return register_method
