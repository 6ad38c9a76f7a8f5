"""Runs the `opgraft` command as `python -m opgraft`."""

import sys

from opgraft.cli import main

sys.exit(main())
