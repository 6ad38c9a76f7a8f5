import argparse

from opgraft.cli.common import Result, add_library_option, load_libraries, report
from opgraft.doctor.machine import describe_machine
from opgraft.library import load
from opgraft.paths import library_path
from opgraft.selftest import selftest
from opgraft.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    libraries = [load(library_path()), *load_libraries(args)]
    findings = selftest(list(dict.fromkeys(op for library in libraries for op in library)))
    machine = describe_machine()
    return report(findings, table(machine.items()) + "\n", machine=machine)
