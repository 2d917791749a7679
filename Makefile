# Every target sets up what it needs, inside .venv.
PYTHON ?= python3
TORCH ?= torch>=2.11,<2.15
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# What is built here runs here, so the GPUs in sight spare the time of the other architectures.
export TORCH_CUDA_ARCH_LIST ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader \
  2>/dev/null | sed -nE 's/^[0-9]+\.[0-9]$$/&+PTX/p')

SOURCES := $(shell find csrc -type f)
BUILT := .venv/built

.PHONY: demo test bench lint lint-python lint-cpp sanitize sanitize-cpu build clean

demo: .venv/extra-examples $(BUILT)
	$(BIN)/python -m examples.train $(ARGS)

test: .venv/extra-test $(BUILT)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

bench: .venv/extra-benchmarks $(BUILT)
	$(BIN)/python -m benchmarks $(ARGS)

lint: lint-python lint-cpp

lint-python: .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-cpp: .venv/extra-lint $(BUILT)
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	grep -o '"file": ".*\.cpp"' build/cmake/compile_commands.json | cut -d: -f2- | \
	  xargs -P $$(nproc) -n 1 $(BIN)/clang-tidy --quiet -p build/cmake

# Without torch's caching allocator, each tensor is an allocation whose bounds can be checked.
# initcheck must see the writes of torch's kernels too.
# A backtrace keeps Python's frames alive, and autograd then makes a factored gradient dense.
sanitize: .venv/extra-test $(BUILT)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	  $(if $(filter initcheck,$(TOOL)),--print-limit 0,--kernel-name kns=toc) \
	  --show-backtrace no --tool $(or $(TOOL),memcheck) $(BIN)/python -m pytest -m "cuda and kernels" $(ARGS)

ASAN := build/asan
ASAN_FLAGS := -O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  -D_GLIBCXX_ASSERTIONS

# The tests import a copy of the package. Python is not instrumented, so ASan is preloaded, with the
# C++ runtime whose exceptions it must intercept. pytest's usual capture would swallow a report.
sanitize-cpu: .venv/extra-test
	cmake -S . -B $(ASAN) -G Ninja -DCMAKE_CXX_FLAGS="$(ASAN_FLAGS)" -DTOC_TORCH_DIR="$$($(BIN)/python \
	  -c 'import torch; print(*torch.__path__)')"
	cmake --build $(ASAN)
	rm -rf $(ASAN)/lib && mkdir $(ASAN)/lib && cp -r torch_optim_cuda $(ASAN)/lib
	rm -f $(ASAN)/lib/*/*.so && cp $(ASAN)/*.so $(ASAN)/lib/torch_optim_cuda
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(BIN)/python -m pytest -o pythonpath="$(ASAN)/lib ." --capture=sys -m "not cuda" \
	  $(or $(ARGS),tests -k "kernels or _ops.py or any_arguments.py")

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
