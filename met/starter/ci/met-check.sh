#!/bin/sh
# Run from the repository's root, with met installed.
# Exit 1: a server will not start, a claim is false, or a plan moved.
set -eu
format=markdown  # this output suits a pull-request comment
if [ -n "${GITHUB_ACTIONS:-}" ]; then format=github; fi
# Add --device if your files name no GPU, and then drop --allow-unknown.
met check . --allow-unknown --allow-empty --format "$format"
met kernels check
met circuit matrix --check --format markdown
