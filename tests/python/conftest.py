"""Options and fixtures for every test. The package must be importable: PYTHONPATH=build/python."""

import os
import subprocess
from pathlib import Path

import pytest

import bitwright

SANITIZED = "libclang_rt" in os.environ.get("LD_PRELOAD", "")  # as by scripts/sanitize.sh


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("measures_memory") and SANITIZED:
            item.add_marker(pytest.mark.skip(reason="a sanitizer's own memory would count"))


@pytest.fixture(scope="session")
def executable():
    """The CLI from the same build folder as the package."""
    return Path(bitwright.__file__).parents[2] / "bitwright"


@pytest.fixture(scope="session")
def cli(executable):
    """cli("run", model, ...) requires the exit status `status`, and returns the finished process."""

    def call(*words, status=0, env=None):
        done = subprocess.run(
            [executable, *map(str, words)],
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=os.environ | (env or {}),
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done

    return call
