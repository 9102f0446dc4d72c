#!/bin/sh
# Installs llama.cpp and a small chat model under .tools/llama, for the tests in tests/llama.
# Needs micromamba and uv. Whatever is already there is kept.
set -eu
cd "$(dirname "$0")/../.."
PATH="$PWD/.tools/uv/bin:$PATH"
prefix="$PWD/.tools/llama"

if [ ! -x "$prefix/bin/llama-server" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'llama.cpp=*=cpu*' >&2
fi

if [ ! -f "$prefix/model.gguf" ]; then
    uv run --quiet --script tools/llama/convert.py HuggingFaceTB/SmolLM2-135M-Instruct "$prefix/model.part" >&2
    mv "$prefix/model.part" "$prefix/model.gguf"
fi

echo "export LLAMA_BIN='$prefix/bin' LLAMA_MODEL='$prefix/model.gguf'"
