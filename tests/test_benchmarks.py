"""The benchmarks take too long to run here, but they must not be left behind when a name moves."""

import importlib
import pkgutil

import benchmarks


def test_every_benchmark_can_be_imported():
    names = [f"benchmarks.{module.name}" for module in pkgutil.iter_modules(benchmarks.__path__)]
    assert len(names) > 5
    assert [importlib.import_module(name).__name__ for name in names] == names
