PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM := .venv-vllm/bin
VLLM_READY := .venv-vllm/.ready
VLLM_LATER := 0.36 0.35 0.34
VLLM_NEWEST := $(firstword $(VLLM_LATER))
NEWEST := .venv-vllm-$(VLLM_NEWEST)
SGLANG := .venv-sglang/bin
SGLANG_READY := .venv-sglang/.ready
RIVALS := .venv-rivals/bin
RIVALS_READY := .venv-rivals/.ready
GPU_PYTHON ?= .venv-gpu/bin/python

.PHONY: demo test test-main test-vllm test-newest-engine test-sglang check chaos lint servers bench hops rivals gpu has-gpu

demo: $(READY)
	$(BIN)/python examples/demo.py

test:
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory \
		test-main test-vllm test-newest-engine test-sglang $(addprefix test-vllm-,$(VLLM_LATER))

test-main: lint servers
	$(BIN)/pytest -n 2 --dist worksteal --durations 15

test-vllm: $(VLLM_READY) servers
	$(VLLM)/pytest tests/vllm_front --durations 5

test-newest-engine: $(NEWEST)/.ready servers
	$(<D)/bin/python -m pytest tests/vllm_front -m slow --durations 5

test-sglang: $(SGLANG_READY) servers
	$(SGLANG)/python -m pytest tests/sglang_front --durations 5

test-vllm-%: .venv-vllm-%/.ready servers
	$(<D)/bin/python -m pytest tests/vllm_front -m "not slow" --durations 5

check: lint servers
	$(BIN)/pytest -m "not slow" -n 2 --dist worksteal

chaos: servers
	FUZZ_EXAMPLES=10000 $(BIN)/pytest tests/fuzz -n 2 --timeout 0
	$(BIN)/python -m tests.chaos
	$(BIN)/python -m tests.chaos --shared-ram --drives 2 --key --faults 20000 --kills 100
	for pool in mooncake s3 file; do $(BIN)/python -m tests.chaos --pool $$pool --faults 5000 --kills 25 || exit; done

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

servers: $(READY)
	$(BIN)/python -m tests.support.install_servers

bench: servers hops rivals $(VLLM_READY) $(SGLANG_READY)
	$(BIN)/python benchmarks/first_token.py
	$(BIN)/python benchmarks/no_reuse.py
	$(BIN)/python benchmarks/peak_memory.py
	$(VLLM)/python benchmarks/vllm_first_token.py
	$(VLLM)/python benchmarks/vllm_no_reuse.py
	$(NEWEST)/bin/python benchmarks/vllm_scheduler.py
	$(VLLM)/python benchmarks/vllm_checks.py
	$(SGLANG)/python benchmarks/sglang_speed.py
	$(VLLM)/python benchmarks/paged_bookkeeping.py
	$(BIN)/python benchmarks/engine_throughput.py
	$(BIN)/python benchmarks/fp8_accuracy.py
	$(BIN)/python benchmarks/jax_copies.py
	$(BIN)/python benchmarks/pool.py
	$(BIN)/python benchmarks/object_pools.py
	$(BIN)/python benchmarks/encryption.py
	$(BIN)/python benchmarks/prefetch.py
	$(VLLM)/python benchmarks/prefetch.py vllm
	$(VLLM)/python benchmarks/vllm_shards.py
	$(BIN)/python benchmarks/shared_ram.py hit
	$(BIN)/python benchmarks/shared_ram.py attach
	$(BIN)/python examples/multiple_choice.py
	$(BIN)/python benchmarks/eviction_hits.py
	$(BIN)/python benchmarks/pauses.py
	$(BIN)/python benchmarks/disk_scale.py
	$(BIN)/python benchmarks/disk_drives.py
	$(BIN)/python benchmarks/disk_rebuild.py

hops: $(READY)
	for geometry in smollm2-135m llama-3.1-8b 4k-fragments; do \
		$(BIN)/kvkeep bench --json --geometry $$geometry > benchmarks/results/$$geometry.json || exit; done
	$(BIN)/python benchmarks/plot.py

rivals: servers $(RIVALS_READY) $(NEWEST)/.ready
	$(NEWEST)/bin/python benchmarks/vllm_rivals.py vLLM
	$(RIVALS)/python benchmarks/vllm_rivals.py LMCache
	$(BIN)/python benchmarks/plot.py

gpu: has-gpu $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/.ready)
	$(GPU_PYTHON) benchmarks/gpu.py

has-gpu:
	@test -e /dev/nvidiactl -o -e /dev/dxg -o -e /dev/kfd || { echo "This host has no GPU driver." >&2; exit 2; }

.venv-gpu/.ready: pyproject.toml | has-gpu
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet vllm==0.33.0 "jax[cuda13]" --editable ".[dev]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(VLLM_READY): pyproject.toml tests/vllm_front/install.py
	$(PYTHON) -m venv .venv-vllm
	$(VLLM)/python tests/vllm_front/install.py 0.33.0
	touch $@

.PRECIOUS: .venv-vllm-%/.ready
.venv-vllm-%/.ready: $(VLLM_READY)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/vllm_front/install.py $*.0 .venv-vllm
	touch $@

$(SGLANG_READY): tests/sglang_front/install.py $(READY)
	$(PYTHON) -m venv .venv-sglang
	$(SGLANG)/python tests/sglang_front/install.py 1.0.1 .venv
	touch $@

$(RIVALS_READY): benchmarks/rivals/install.py $(VLLM_READY)
	$(PYTHON) -m venv .venv-rivals
	$(RIVALS)/python benchmarks/rivals/install.py .venv-vllm
	touch $@
