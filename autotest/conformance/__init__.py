"""What every adapter must pass: `pytest --pyargs autotest.conformance --autotest-target=NAME`.

It tests the adapter, not the framework, so it keeps to calls that any framework gets right.
"""
