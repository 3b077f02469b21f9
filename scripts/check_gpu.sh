#!/usr/bin/env bash
# Everything that needs a GPU, cut off after ten minutes. DIR needs 34 GB; the GPU, 80 GB for diffusers' side.
#   bash scripts/check_gpu.sh DIR
set -euo pipefail
folder=$(realpath "${1:?give a folder for the random weights}")
cd "$(dirname "$0")/.."
timeout 600 bash -c 'python -m scripts.benchmark --repeats 1 && python -m scripts.rehearse "$0"' "$folder"
