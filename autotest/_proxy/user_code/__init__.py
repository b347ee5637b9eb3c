"""A step that calls the user's own code, which may take, change and return any object."""
