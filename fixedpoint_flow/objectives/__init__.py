"""The losses, as pure functions of a key, callables and a batch."""
