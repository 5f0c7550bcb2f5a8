"""`python -m imagine_jax` is `imagine`."""

import sys

from imagine_jax.cli import main

sys.exit(main())
