import sys

from jax_attn._cli import main

if __name__ == "__main__":
    sys.exit(main())
