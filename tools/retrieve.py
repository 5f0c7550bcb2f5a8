"""Build the neighbour tables before training. The arguments are those of `imagine retrieve`."""

import sys

from imagine_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["retrieve", *sys.argv[1:]]))
