#!/bin/sh
# Installs HEAD from a wheel, an sdist and a git URL, each into a clean environment with no torch,
# and generates from the ONNX folder $1 and from the same model's id. It compiles three times, so CI
# leaves it out.
# PYTHON builds the wheel, and OTHER_PYTHON installs it.
set -eu
model=$(realpath "$1")
repository=$(git rev-parse --show-toplevel)
commit=$(git rev-parse HEAD)
: "${PYTHON:=python3}" "${OTHER_PYTHON:=$PYTHON}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export KVFUSE_CACHE="$work/cache" ORT_DISABLE_TELEMETRY=1

check() {
  echo "== $2, $($1 --version)"
  "$1" -m venv --clear user
  user/bin/pip install --quiet "$3"
  before=$(user/bin/pip freeze | grep '^onnxruntime')
  user/bin/pip install --quiet "$2"
  test "$(user/bin/pip freeze | grep -E '^(onnxruntime|torch)')" = "$before"
  for name in "$model" HuggingFaceTB/SmolLM2-135M-Instruct; do
    user/bin/kvfuse generate "$name" "What is the capital of France?" --max-tokens 16 >answer
    cat answer
    test -f first-answer || cp answer first-answer
    cmp answer first-answer
  done
}

git clone --quiet "$repository" source
git -C source checkout --quiet "$commit"
"$PYTHON" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --sdist --wheel --outdir dist source >build.log || { cat build.log; exit 1; }

check "$OTHER_PYTHON" dist/*.whl onnxruntime
check "$PYTHON" dist/*.tar.gz onnxruntime==1.24.4
check "$PYTHON" "git+file://$repository@$commit" onnxruntime-rocm
