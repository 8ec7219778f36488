"""The two halves of local attention, and the transpose of the second."""
