# Every target sets up what it needs, inside .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11,<2.15
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

SOURCES := $(shell find csrc -type f)
BUILT := .venv/built

.PHONY: demo test bench lint sanitize build clean

demo: .venv/extra-examples $(BUILT)
	$(BIN)/python -m examples.train $(ARGS)

test: .venv/extra-test $(BUILT)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

bench: .venv/extra-benchmarks $(BUILT)
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/extra-lint $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	grep -o '"file": ".*\.cpp"' build/cmake/compile_commands.json | cut -d: -f2- | \
	  xargs -P 4 -n 1 $(BIN)/clang-tidy --quiet -p build/cmake

# Without torch's caching allocator, each tensor is an allocation whose bounds can be checked.
# A backtrace keeps Python's frames alive, and autograd then makes a factored gradient dense.
sanitize: .venv/extra-test $(BUILT)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=toc \
	  --show-backtrace no --tool $(or $(TOOL),memcheck) $(BIN)/python -m pytest -m "cuda and kernels" $(ARGS)

build: $(BUILT)

clean:
	rm -rf build out $(BUILT) torch_optim_cuda/*.so

# If $(PYTHON) has a torch, the new environment sees its packages rather than download another.
.venv/ready:
	$(PYTHON) -c "import importlib.util as u, site; u.find_spec('torch') and \
	  print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" > .outer.pth
	$(PYTHON) -m venv .venv
	mv .outer.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(BIN)/python -m pip install --quiet "$(TORCH)" "setuptools>=77" "cmake>=3.25" ninja
	touch $@

.PRECIOUS: .venv/extra-%
.venv/extra-%: pyproject.toml .venv/ready
	@echo "Installing and compiling. The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@

$(BUILT): .venv/ready CMakeLists.txt setup.py $(SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
