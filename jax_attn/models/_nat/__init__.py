"""NAT (Hassani and others, 2023) and DiNAT (Hassani and Shi, 2022)."""
