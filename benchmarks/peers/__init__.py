"""A peer is any other implementation of one of our operations."""
