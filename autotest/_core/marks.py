"""How the plugin knows a decorated test, without importing torch."""

MARK = "__autotest__"  # the attribute that names a function's decorator
TARGET = "__autotest_target__"  # and the one with its `target=`
