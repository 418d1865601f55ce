PYTHON ?= python3
# implicit does not build on a newer one.
PEERS_PYTHON ?= python3.14
BIN := .venv/bin
NATIVE := -O3 -march=native
TESTS := -q -n 2 --dist loadfile --no-loadscope-reorder
# These start, kill and wait for many processes.
CLUSTER_TESTS := tests/test_cluster.py tests/test_failures.py tests/test_remote.py
# Each process that a test starts would otherwise compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-clusters lint peers

demo: .venv/installed
	$(BIN)/qmc-dask demo

test: .venv/installed-dev
	$(BIN)/pytest $(TESTS) $(addprefix --ignore=,$(CLUSTER_TESTS))

test-clusters: .venv/installed-dev
	$(BIN)/pytest $(TESTS) $(CLUSTER_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The benchmarks' rivals, in an environment of their own. This needs a C++ compiler.
peers:
	$(PEERS_PYTHON) -m venv .peers
	.peers/bin/pip install -q numpy scipy pandas pyarrow setuptools threadpoolctl cmfrec implicit pymanopt pyspark myfm
	F="$(NATIVE) -DUSEAVX -DUSEOMP -fopenmp"; CFLAGS=$$F CXXFLAGS=$$F LDFLAGS=-fopenmp \
		.peers/bin/pip install -q --no-cache-dir --no-binary libmf libmf
	CXXFLAGS="$(NATIVE)" .peers/bin/pip install -q --force-reinstall --no-deps --no-cache-dir --no-binary myfm myfm

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
