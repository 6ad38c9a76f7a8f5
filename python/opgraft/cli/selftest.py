"""`opgraft selftest`: runs every op in every runtime that is installed."""

import argparse

from opgraft.base.library import load
from opgraft.base.paths import library_path
from opgraft.base.text import table
from opgraft.cli.common import Result, add_library_option, load_libraries, report
from opgraft.tools.doctor.machine import describe_machine
from opgraft.tools.selftest import selftest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    libraries = [load(library_path()), *load_libraries(args)]
    findings = selftest(list(dict.fromkeys(op for library in libraries for op in library)))
    machine = describe_machine()
    return report(findings, table(machine.items()) + "\n", machine=machine)
