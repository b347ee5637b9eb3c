"""Open any Python object: list its parts, copy it, and put other tensors into it."""
