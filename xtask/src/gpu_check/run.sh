#!/bin/sh
# Checks Consort on this machine's NVIDIA cards, and writes gpu-report.txt in the current folder.
# PYTHON names the interpreter that has PyTorch, if it is not python3. It is optional.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}

# PyTorch brings all of NVIDIA's libraries, so with it nothing else needs installing.
wheels=$("$python" -c '
import glob, nvidia, os
print(":".join(lib for root in nvidia.__path__ for lib in glob.glob(os.path.join(glob.escape(root), "*", "lib"))))
' 2>/dev/null) || wheels=
if [ -n "$wheels" ]; then
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$wheels"
fi

exec "$here/consort-gpu-check" gpu-check --report gpu-report.txt --cases "$here/cases" --python "$python" "$@"
