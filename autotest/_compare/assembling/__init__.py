"""Work out how the pieces of the ranks make up a whole tensor."""
