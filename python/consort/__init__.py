"""Train and run audio models: source separators, speech synthesisers, vocoders and encoders.

Keyword arguments are the command line's flags: `devices=2` is `--devices 2`, `tta=True` is
`--tta`, and `set={"train.steps": 500}` is `--set train.steps=500`.
"""

import os as _os

from ._batches import Batches
from ._commands import Run, command, convert, embed, speak, train, transcribe, validate
from ._errors import Error, InputError
from ._native import __version__
from ._separator import Separator, Stems

__all__ = [
    "Batches",
    "Error",
    "InputError",
    "Run",
    "Separator",
    "Stems",
    "__version__",
    "command",
    "convert",
    "embed",
    "speak",
    "train",
    "transcribe",
    "validate",
]

# Candle's own pool would spin on every core, ignoring `runtime.threads`. No heavy op uses it.
_os.environ.setdefault("CANDLE_NUM_THREADS", "1")
