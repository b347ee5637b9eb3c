"""The pytest plugin. pytest loads `hooks`, which registers a `session` if the run needs ranks."""

# The names under which pytest knows the two sides.
SESSION, WORKER = "autotest-session", "autotest-worker"
XDIST = "autotest starts its own processes and does not run under pytest-xdist; leave out -n, or give -n 0"
