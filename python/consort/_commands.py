"""The commands as functions. Each takes its command's arguments, and its flags as keywords."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _process
from ._arguments import StrPath, words


@dataclass(frozen=True)
class Run:
    """A finished training run. It can be given wherever weights are taken."""

    path: Path
    """The run folder."""
    steps: int
    metrics: dict[str, float | None]
    """The best validation's scores, such as `sdr`. Empty without validation data."""
    best_checkpoint: Path | None
    last_checkpoint: Path
    log: list[dict[str, Any]] = field(repr=False)
    """The records of `metrics.jsonl`: one for each step, and one for each validation."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def command(name: str, /, *arguments: Any, **flags: Any) -> list[Any]:
    """Runs any command, such as `models` or `export`, and returns the records of its `--json`."""
    return _process.run([name, *words(arguments, flags)])


def train(*configs: StrPath, **flags: Any) -> Run:
    """Trains, or resumes the run in `out`. Ctrl-C saves a checkpoint before it is raised."""
    here = Path.cwd()
    summary = command("train", *configs, **flags)[0]
    last, best = here / summary["last_checkpoint"], summary["best_checkpoint"]
    folder = last.parent.parent
    with (folder / "metrics.jsonl").open("rb") as lines:
        log = [json.loads(line) for line in lines]
    best_step = summary["best"] and summary["best"]["step"]
    scores = {record["step"]: record["metrics"] for record in log if "metrics" in record}
    best = best and here / best
    return Run(folder, summary["steps"], scores.get(best_step, {}), best, last, log)


def validate(weights: StrPath, **flags: Any) -> dict[str, Any]:
    """Scores a model on `valid`, or on the validation data of its config."""
    return dict(command("validate", weights, **flags)[0])


def speak(weights: StrPath, text: str | None = None, *, out: StrPath, **flags: Any) -> Path:
    """Speaks `text`, or each line of the file `list`, in the voice of `reference`. Returns `out`."""
    command("speak", weights, text=text, out=out, **flags)
    return Path(out)


def transcribe(*inputs: StrPath, out: StrPath, **flags: Any) -> Path:
    """Cuts recordings into transcribed clips, and returns the path of their `metadata.csv`."""
    return Path(command("transcribe", *inputs, out=out, **flags)[0]["path"])


def convert(
    weights: StrPath,
    source: StrPath,
    *,
    target: StrPath | list[StrPath],
    out: StrPath,
    **flags: Any,
) -> Path:
    """Converts a recording, or a folder of them, to the voice of `target`. Returns `out`."""
    command("convert", weights, source, target=target, out=out, **flags)
    return Path(out)


def embed(weights: StrPath, *inputs: StrPath, out: StrPath, **flags: Any) -> list[Path]:
    """Writes each recording's features for `numpy.load`, and returns the files' paths, sorted."""
    records = command("embed", weights, *inputs, out=out, **flags)
    return sorted(Path(record["path"]) for record in records)
