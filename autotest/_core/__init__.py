"""Plain data and small tools that every other part uses. Only `objects` imports torch."""
