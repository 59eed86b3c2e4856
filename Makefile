BIN := .venv/bin
UV := .tools/bin/uv
INSTALLED := .venv/.installed-dev
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: test demo lint docs wheel bench

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist loadfile

demo: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python examples/demo.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every page is read afresh, so every tutorial runs against the present code.
docs: .venv/.installed-docs
	$(ONE_THREAD) $(BIN)/sphinx-build -M html docs docs/_build --fresh-env --fail-on-warning

wheel: | $(UV)
	$(ONE_THREAD) scripts/check-wheel $(abspath $(UV))

# Over an hour. Run nothing else meanwhile.
bench: $(INSTALLED) .venv/.installed-bench
	$(BIN)/python -m benchmarks.run
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.validation timing
	$(BIN)/python -m benchmarks.leave_one_out
	$(BIN)/python -m benchmarks.r_mixed_models
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.out_of_core

$(UV):
	python3 -m venv .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check uv

# uv finds or fetches the Python that .python-version names.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/.installed-%: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --editable '.[$*]'
	@touch $@
