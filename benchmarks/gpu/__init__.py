"""The cuda back end on a GPU."""
