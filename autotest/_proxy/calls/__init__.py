"""One dual call as a step: the reference's side, the target's, and what either has changed."""
