"""Compares how soon Consort and MSST reach a score.

learning.py prepare MUSIC DIR
    writes the long benchmarks' songs: DIR/train, DIR/choose and DIR/report
learning.py compare CONSORT PEER_SCRIPT TYPE CONFIG SETTINGS TRAIN VALID SEED...
    for each seed, runs MSST on CONFIG, and then Consort and MSST with SETTINGS on top
"""

import contextlib
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

LONG_RATE = 11025
SCORED_SECS = (30, 90)
CHOOSING_SONGS = (1, 4)


def prepare(music: str, out: str) -> None:
    import soundfile
    from scipy.signal import resample_poly

    songs = sorted(Path(music, "train").iterdir())
    parts = ["choose" if index in CHOOSING_SONGS else "train" for index in range(len(songs))]
    held_out = [(song, "report") for song in Path(music, "valid").iterdir()]
    for song, part in [*zip(songs, parts, strict=True), *held_out]:
        stems = {}
        for stem in ["guitar", "backing"]:
            audio, rate = soundfile.read(song / f"{stem}.wav")
            scored = audio[SCORED_SECS[0] * rate : SCORED_SECS[1] * rate]
            stems[stem] = resample_poly(audio if part == "train" else scored, LONG_RATE, rate)
        if part != "train":
            stems["mixture"] = stems["guitar"] + stems["backing"]
        folder = Path(out, part, song.name)
        folder.mkdir(parents=True)
        for stem, audio in stems.items():
            soundfile.write(folder / f"{stem}.wav", audio, LONG_RATE, "FLOAT")


def with_settings(peer_script: str, settings_path: str, *arguments: str) -> None:
    """Runs the peer's `learn` with Consort's optimizer, schedule, loss and steps."""
    settings = tomllib.loads(Path(settings_path).read_text())
    optimizer_name, steps = settings["optimizer"]["name"], settings["train"]["steps"]
    if (optimizer_name, settings["schedule"]["name"]) != ("soap", "linear"):
        sys.exit("only SOAP with a linear schedule is translated for MSST")
    peer = runpy.run_path(peer_script)["learn"].__globals__
    import torch
    from pytorch_optimizer import SOAP

    def build(args: Any) -> tuple[Any, Any, Any]:
        model, config = peer["get_model_from_config"](args.type, args.config)
        config.training.num_steps = steps
        optimizer = SOAP(model.parameters(), lr=settings["optimizer"]["lr"])
        return model, config, optimizer

    def update(args: Any, model: Any, _: Any, optimizer: Any, stems: Any, mixture: Any) -> None:
        torch.nn.functional.l1_loss(model(mixture), stems).backward()
        optimizer.step()
        optimizer.zero_grad()

    peer.update(build=build, update=update)


def timed(*command: object) -> tuple[float, Any]:
    start = time.perf_counter()
    output = subprocess.run([str(word) for word in command], capture_output=True, check=False)
    if output.returncode:
        sys.exit(output.stderr.decode())
    return time.perf_counter() - start, json.loads(output.stdout)
