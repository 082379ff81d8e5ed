TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BIN := $(TARGET)/release
VENV := $(TARGET)/venv

# Workspaces of their own, which `--workspace` does not reach.
KERNEL := --manifest-path guest/kernel/Cargo.toml
RUST_EXAMPLE := --manifest-path examples/hello-rust/Cargo.toml
CLIENT := --manifest-path tests/firecracker/client/Cargo.toml

# The S3-compatible server that the tests start.
S3_SERVER := github.com/versity/versitygw/cmd/versitygw@v1.8.0

HAS_KVM := $(shell test -r /dev/kvm -a -w /dev/kvm && echo yes)
# The crates whose own tests run VMs.
VM_CRATES := quickmatch quickmatch-vmm

export PYTHONDONTWRITEBYTECODE := 1

.PHONY: build demo bench test lint unit e2e tools
.NOTPARALLEL:

build:
	@.ci/setup build
	cargo build --release --locked

demo: build
	@examples/demo.sh "$(BIN)/quickmatch"

bench: build
	"$(BIN)/quickmatch-bench" start $(ARGS)

test: lint unit e2e

lint: tools
	cargo fmt --check --all
	cargo fmt --check $(KERNEL)
	cargo fmt --check $(RUST_EXAMPLE)
	cargo fmt --check $(CLIENT)
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/mypy"
	git ls-files -z '*.sh' .ci tests/lab/run | xargs -0 shellcheck
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked $(KERNEL) --examples --release --target-dir "$(TARGET)/kernel-lint" -- -D warnings
	cargo clippy --locked $(RUST_EXAMPLE) --all-targets --target-dir "$(TARGET)/examples" -- -D warnings
	cargo clippy --locked $(CLIENT) --target-dir "$(TARGET)/examples" -- -D warnings

unit: tools
ifdef HAS_KVM
	cargo test --locked --workspace
else
	cargo test --locked --workspace $(VM_CRATES:%=--exclude %)
	cargo run --locked -- runtime add python3.11 --data-dir "$(TARGET)/tmp"
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(CURDIR)/tests/lab/run" \
		cargo test --locked --release $(VM_CRATES:%=--package %)
endif

e2e: tools build
	cargo build --locked $(RUST_EXAMPLE) --examples --release --target-dir "$(TARGET)/examples"
	CARGO_TARGET_DIR="$(TARGET)" "$(VENV)/bin/pytest" $(ARGS)

tools:
	@.ci/setup test
	@cmp -s tests/requirements.txt "$(VENV)/requirements.txt" || { \
		python3 -m venv --clear "$(VENV)" && \
		"$(VENV)/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt && \
		cp tests/requirements.txt "$(VENV)"; }
	@grep -qsxF $(S3_SERVER) "$(TARGET)/s3/version" || { \
		GOBIN="$(TARGET)/s3" go install $(S3_SERVER) && echo $(S3_SERVER) >"$(TARGET)/s3/version"; }
	@CARGO_TARGET_DIR="$(TARGET)" tests/lab/run
