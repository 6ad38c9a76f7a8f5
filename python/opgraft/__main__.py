import sys

from opgraft.cli import main

sys.exit(main())
