# Run these through ./x, which installs what they need.

set shell := ["bash", "-euo", "pipefail", "-c"]
set positional-arguments

[private]
default:
    @just --list --unsorted

# Send the integrity checker twice round three hosts on loopback
demo:
    @cargo build --quiet --locked --package dago
    @examples/checker/demo "${CARGO_TARGET_DIR:-target}/debug"

# Run the linters and every test
test: lint
    tests/dependencies advisories
    tests/all

# Run one suite of tests/, as in `./x suite user hops`
suite name *arguments:
    @tests/run "$@"

# Run rustfmt, clippy, shellcheck, ruff, mypy and the check of licences
lint:
    cargo fmt --all --check
    tests/dependencies licenses
    cargo clippy --quiet --locked --workspace --all-targets --features dago-fuzz/targets -- -D warnings
    git grep -lE '^(#!/bin/(ba)?sh|# shellcheck shell=)' -- ':!*.rs' ':!*.md' | xargs shellcheck --external-sources
    "$DAGO_PYTHON_TOOLS/ruff" check --quiet --no-cache
    "$DAGO_PYTHON_TOOLS/ruff" format --quiet --no-cache --check
    git ls-files 'shim/*.py' 'examples/*.py' 'python/*.py' | xargs "$DAGO_PYTHON_TOOLS/mypy" --strict --cache-dir /dev/null --python-executable "$(tests/python/prepare)/bin/python"

# Build a .deb and a Python wheel, in target/package
package:
    @cargo build --quiet --locked --release --package dago
    @packaging/build "${CARGO_TARGET_DIR:-target}"/{release,package}
    @out=$(realpath "${CARGO_TARGET_DIR:-target}")/package; cd python; "$DAGO_PYTHON_TOOLS/maturin" build --quiet --release --out "$out"

# Run 500 journeys, or DAGO_JOURNEYS, through random faults
soak:
    DAGO_SEED=${DAGO_SEED:-$RANDOM} DAGO_JOURNEYS=${DAGO_JOURNEYS:-500} tests/run soak --nocapture

# Time DAGO beside its peers; or only some parts, as in `./x bench start hop`
bench *parts:
    @cargo build --quiet --locked --release --package dago
    @tests/python/prepare release >/dev/null
    @cargo bench --quiet --locked --package dago-tests --config "target.'cfg(unix)'.runner='$PWD/tests/stage'" -- "$@"
