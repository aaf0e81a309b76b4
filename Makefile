PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
RUNTIMES := build/runtimes

.PHONY: demo test lint system-test

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/ready: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/ready
	$(BIN)/toolkit train --arch residual25
	$(BIN)/toolkit export
	$(BIN)/toolkit bench --input-size 28,40,56
	$(BIN)/toolkit train --arch spp
	$(BIN)/toolkit export
	$(BIN)/toolkit bench --input-size 28,40,56

test: .venv/ready
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The runtimes that tests/exporting/test_deployment.py runs the files in. The OpenCV releases are old on purpose.
$(RUNTIMES)/ready: Makefile .venv/ready
	rm -rf $(RUNTIMES)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(RUNTIMES)/ort --channel conda-forge "onnxruntime-cpp=*=*cpu*"
	$(BIN)/python -m pip install --quiet --no-deps --target $(RUNTIMES)/opencv4 opencv-python-headless==4.10.0.84
	$(BIN)/python -m pip install --quiet --no-deps --target $(RUNTIMES)/opencv5 opencv-python-headless==5.0.0.93
	touch $@

# Requires Node.js, micromamba, the Debian packages in .ci/run, a package index and the model hub.
system-test: .venv/ready $(RUNTIMES)/ready
	npm ci --prefix tests/web --no-audit --no-fund
	$(BIN)/pytest -m system
