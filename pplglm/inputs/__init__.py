"""Convert the arguments of a call to a ``Design``."""
