#!/bin/sh
# Installs llama.cpp and a small chat model under .tools/llama, for tests/llama and the benchmarks.
# Usage: setup.sh [MODEL], where MODEL is one of HuggingFaceTB's SmolLM2 models.
# Needs micromamba and uv. Whatever is already there is kept.
set -eu
cd "$(dirname "$0")/../.."
PATH="$PWD/.tools/uv/bin:$PATH"
prefix="$PWD/.tools/llama"
name="${1:-SmolLM2-135M-Instruct}"
model="$prefix/$name.gguf"

if [ ! -x "$prefix/bin/llama-server" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'llama.cpp=*=cpu*' >&2
fi

if [ ! -f "$model" ]; then
    uv run --quiet --script tools/llama/convert.py "HuggingFaceTB/$name" "$model.part" >&2
    mv "$model.part" "$model"
fi

echo "export LLAMA_BIN='$prefix/bin' LLAMA_MODEL='$model'"
