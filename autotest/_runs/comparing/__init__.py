"""Compare two runs. One *leads*: it runs as it is, and is recorded. The other *follows*: it takes the
leader's weights, gradients and optimizer's state over in each step, after its own have been recorded.
"""
