"""Compare two runs, of which one *leads* and the other *follows*.

The leader runs as it is, and is recorded. In each step the follower records its own weights, gradients and
state, and then takes the leader's over.
"""
