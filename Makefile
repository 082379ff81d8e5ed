TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BIN := $(TARGET)/release
VENV := $(TARGET)/venv

# Workspaces of their own, which `--workspace` does not reach.
KERNEL := --manifest-path guest/kernel/Cargo.toml
RUST_EXAMPLE := --manifest-path examples/hello-rust/Cargo.toml
CLIENT := --manifest-path tests/firecracker/client/Cargo.toml
GO_CLIENT := tests/firecracker/go-client

# The S3-compatible server that the tests start. It is built unoptimised, which is quicker.
S3_SERVER := github.com/versity/versitygw/cmd/versitygw@v1.8.0

# OpenTofu and the real AWS provider, from conda-forge.
TOFU := opentofu=1.11.5 terraform-provider-aws=6.46.0

# From there too, unless the host has them.
export PATH := $(TARGET)/go/bin:$(TARGET)/node/bin:$(PATH)
GO := go-nocgo=1.26
NODE := nodejs=20

# What `make bench` runs. It also takes QUICK=1 and FIRECRACKER=PATH.
BENCHMARKS := start parts burst memory density rate scale ipc redis chain stream gateway byway cluster guest jail import

HAS_KVM := $(shell test -r /dev/kvm -a -w /dev/kvm && echo yes)

export PYTHONDONTWRITEBYTECODE := 1

.PHONY: build demo dist bench fuzz test lint unit e2e tools
.NOTPARALLEL:

build:
	@.ci/setup build
	cargo build --release --locked

demo: build
	@examples/demo.sh "$(BIN)/quickmatch"

dist: build
	@packaging/dist.sh "$(BIN)" "$(TARGET)/dist"

bench: build
	for name in $(BENCHMARKS); do \
		"$(BIN)/quickmatch-bench" $$name --out "$(TARGET)/bench" $(if $(QUICK),--quick) \
			$$(case $$name in start|burst|memory) echo $(FIRECRACKER:%=--firecracker %);; esac) || exit; \
	done
	"$(BIN)/quickmatch-bench" report --out "$(TARGET)/bench"

# It takes SECONDS=N for each target, and TARGETS='NAME ...'.
fuzz:
	@.ci/setup build
	fuzz/run.sh "$(TARGET)/fuzz" $(or $(SECONDS),60) $(TARGETS)

# $(call beside,FIRST,SECOND[,WRAPPER]) makes both at once, and shows SECOND's output when both have
# ended. SECOND runs under WRAPPER: `nice` keeps compilers from starving a lab.
beside = log=$$(mktemp); $(3) $(MAKE) $(2) >"$$log" 2>&1 & $(MAKE) $(1); first=$$?; wait $$!; second=$$?; \
	cat "$$log"; rm "$$log"; exit $$((first | second))

# Downloads and end-to-end cases both leave a core idle. These cases even out the two halves.
BENCHMARK_CASES := tests/test_benchmark.py
test:
	@.ci/setup test
	@$(call beside,build,tools)
ifdef HAS_KVM
	@$(call beside,e2e ARGS="--ignore $(BENCHMARK_CASES) $(ARGS)",lint unit e2e ARGS="$(BENCHMARK_CASES) $(ARGS)")
else
	@$(call beside,e2e ARGS="$(if $(EVERY),,--core) $(ARGS)",lint unit,nice)
endif

lint: tools
	cargo fmt --check --all
	cargo fmt --check $(KERNEL)
	cargo fmt --check $(RUST_EXAMPLE)
	cargo fmt --check $(CLIENT)
	cd $(GO_CLIENT) && ! gofmt -l . | grep . && go vet
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/mypy"
	git ls-files -z '*.sh' .ci 'tests/lab/run*' | xargs -0 shellcheck
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked $(KERNEL) --examples --release --target-dir "$(TARGET)/kernel-lint" -- -D warnings
	cargo clippy --locked $(RUST_EXAMPLE) --all-targets --target-dir "$(TARGET)/examples" -- -D warnings
	cargo clippy --locked $(CLIENT) --all-targets --target-dir "$(TARGET)/examples" -- -D warnings

unit: tools $(if $(HAS_KVM),,build)
ifdef HAS_KVM
	cargo test --locked --workspace
else
	$(if $(EVERY),"$(BIN)/quickmatch" runtime add python3.11 --data-dir "$(TARGET)/tmp")
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(CURDIR)/tests/lab/runner" \
		cargo test --locked --workspace
endif

e2e: tools build
	cargo build --locked --release --package quickmatch-sdk --package quickmatch-shop --examples
	cargo build --locked $(RUST_EXAMPLE) --examples --release --target-dir "$(TARGET)/examples"
	RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --package quickmatch-byway --examples \
		--target x86_64-unknown-linux-gnu --target-dir "$(TARGET)/examples"
	CARGO_TARGET_DIR="$(TARGET)" "$(VENV)/bin/pytest" $(ARGS)

# $(call conda,FOLDER,PACKAGES)
conda = grep -qsxF "$(2)" "$(TARGET)/$(1)/version" || { \
	micromamba create -qy -p "$(TARGET)/$(1)" -c conda-forge $(2) && echo "$(2)" >"$(TARGET)/$(1)/version"; }

tools:
	@.ci/setup test
	@go version 2>&1 | grep -qE ' go1\.(2[6-9]|[3-9][0-9])' || $(call conda,go,$(GO))
	@{ node --version && npm --version; } 2>&1 | tr '\n' ' ' | grep -qE '^v20[0-9.]+ [0-9.]+ $$' || $(call conda,node,$(NODE))
	@cmp -s tests/requirements.txt "$(VENV)/requirements.txt" || { \
		python3 -m venv --clear "$(VENV)" && \
		"$(VENV)/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt && \
		cp tests/requirements.txt "$(VENV)"; }
	@grep -qsxF $(S3_SERVER) "$(TARGET)/s3/version" || { \
		GOBIN="$(TARGET)/s3" go install -gcflags='all=-N -l -dwarf=false' -ldflags=-s $(S3_SERVER) && echo $(S3_SERVER) >"$(TARGET)/s3/version"; }
	@$(call conda,tofu,$(TOFU))
	@cmp -s tests/sdk/package.json "$(TARGET)/sdk/installed.json" || { \
		mkdir -p "$(TARGET)/sdk" && cp tests/sdk/package.json "$(TARGET)/sdk" && \
		npm install --prefix "$(TARGET)/sdk" --silent --no-audit --no-fund --ignore-scripts && \
		cp tests/sdk/package.json "$(TARGET)/sdk/installed.json"; }
	@CARGO_TARGET_DIR="$(TARGET)" tests/lab/run
