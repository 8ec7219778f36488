"""Local attention, which serves windowed and neighborhood attention alike."""
