"""The self-referential recurrence."""
