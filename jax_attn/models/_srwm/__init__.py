"""Models on self-referential weight matrices (Irie, Schlag, Csordás and Schmidhuber, 2022)."""
