"""The method interface: a method declares what it needs, and the runner provides it."""
