#!/usr/bin/env bash
# The scheduler sets TP before it runs this.
options=(--tensor-parallel-size "$TP" --max-model-len "${CONTEXT:-16K}")

exec vllm serve Qwen/Qwen3-8B "${options[@]}" --port "$PORT"
