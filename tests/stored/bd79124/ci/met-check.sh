#!/bin/sh
# Run from the repository's root, with met installed. Exit 1: a claim is false, or a plan moved.
set -eu
met kernels check
met circuit matrix --check --format markdown  # this output suits a pull-request comment
