"""Where each wrapper keeps a weight's numbers. They go by private attributes, and use no collective."""
