"""The method interface: a method declares what it needs, and the runner provides it."""

from .interface import Outputs, Report, Scan, stackable
from .registration import register_method

__all__ = ["Outputs", "Report", "Scan", "register_method", "stackable"]
