"""`python -m prefetch` is the `prefetch` command."""

import sys

from prefetch.cli.main import main

sys.exit(main())
