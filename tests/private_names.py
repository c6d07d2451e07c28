"""Tells the names that a library keeps to itself."""


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("_")
