"""What the ops of faulty_ops.cpp are meant to do."""

from pathlib import Path

import opgraft

library = opgraft.load(Path(__file__).with_suffix(".cpp"), cuda=False)
opgraft.reference(library.slight)(lambda x: x * x)
opgraft.reference(library.tail)(lambda x, mode, crash_at: x.clone())
