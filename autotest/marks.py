"""How the plugin knows a decorated test, without importing torch."""

MARK = "__autotest__"  # the attribute that names a function's decorator
