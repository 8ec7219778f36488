"""The way from a kernel's declared operands to the back end that runs it."""
