PYTHON ?= python3
BIN := .venv/bin
NATIVE := -O3 -march=native
TESTS := -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-lowest lint peers

demo: .venv/installed
	$(BIN)/qmc-dask demo

test: .venv/installed-dev
	$(BIN)/pytest $(TESTS)

# The same tests on the lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear .lowest
	.lowest/bin/pip install -q uv
	.lowest/bin/uv pip install -q --python .lowest --resolution lowest-direct -e ".[dev]"
	.lowest/bin/pytest $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The benchmarks' rivals, in an environment of their own. This needs a C++ compiler.
peers:
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q numpy scipy pandas pyarrow setuptools threadpoolctl cmfrec pymanopt pyspark myfm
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
