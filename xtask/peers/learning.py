"""Compares how soon Consort and MSST reach a score.

learning.py prepare MUSIC DIR
    writes the long benchmarks' songs: DIR/train, DIR/choose and DIR/report
learning.py compare CONSORT PEER_SCRIPT TYPE CONFIG SETTINGS TRAIN VALID SEED...
    for each seed, runs MSST on CONFIG, and then Consort and MSST with SETTINGS on top

MSST's Muon needs pytorch_optimizer 3.9.
"""

import contextlib
import json
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tomllib

THREADS = 2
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


def msst_with(
    peer_script: str, kind: str, config: str, path: str, data: str, valid: str, seed: str
) -> None:
    """Runs the peer's `learn` with the optimizer, schedule, loss and steps of a Consort file."""
    settings = tomllib.loads(Path(path).read_text())
    muon, schedule, steps = settings["optimizer"], settings["schedule"], settings["train"]["steps"]
    losses = settings.get("loss", {}).get("names")
    if (muon["name"], schedule["name"]) != ("muon", "linear") or losses not in (None, ["l1"]):
        sys.exit("only Muon, a linear schedule and the L1 loss are translated for MSST")
    peer = runpy.run_path(peer_script)["learn"].__globals__
    import numpy
    import torch
    from msst.utils.muon import Muon

    def build(args: Any) -> tuple[Any, Any, Any]:
        model, config = peer["get_model_from_config"](args.type, args.config)
        config.training.num_steps = steps
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == flag], "use_muon": flag}
            for flag in (True, False)
        ]
        lr, warmup = muon["lr"], schedule["warmup_steps"]
        optimizer = Muon(groups, lr, muon.get("momentum", 0.95), adamw_lr=lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(step / warmup, (steps - step) / (steps - warmup))
        )
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return model, config, optimizer

    def update(args: Any, model: Any, _: Any, optimizer: Any, stems: Any, mixture: Any) -> None:
        torch.nn.functional.l1_loss(model(mixture), stems).backward()
        optimizer.step()
        optimizer.zero_grad()

    peer.update(build=build, update=update if losses else peer["update"])
    torch.set_num_threads(THREADS)
    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed(int(seed))
    args = SimpleNamespace(type=kind, config=config, data=data, valid=valid, bf16=False)
    with contextlib.redirect_stdout(sys.stderr):
        scores = peer["learn"](args)
    print(json.dumps(scores))


def timed(*command: str) -> tuple[float, Any]:
    start = time.perf_counter()
    output = subprocess.run(command, capture_output=True, check=False)
    if output.returncode:
        sys.exit(output.stderr.decode())
    return time.perf_counter() - start, json.loads(output.stdout)


def compare(
    consort: str,
    peer_script: str,
    kind: str,
    config: str,
    settings: str,
    data: str,
    valid: str,
    *seeds: str,
) -> None:
    def msst(seed: str) -> tuple[float, float]:
        line = [peer_script, "learn", kind, config, data, valid, "--seed", seed]
        seconds, scores = timed(sys.executable, *line)
        return seconds, scores["sdr"]

    def msst_with_settings(seed: str) -> tuple[float, float]:
        line = [__file__, "msst-with", peer_script, kind, config, settings, data, valid, seed]
        seconds, scores = timed(sys.executable, *line)
        return seconds, scores["sdr"]

    def ours(seed: str) -> tuple[float, float]:
        keys = [f"model.type={kind}", f"train.seed={seed}", f"runtime.threads={THREADS}"]
        line = [config, settings, "--data", data, "--valid", valid, "--device", "cpu", "--json"]
        with tempfile.TemporaryDirectory() as run:
            line += ["--out", run, *(f"--set={key}" for key in keys)]
            seconds, result = timed(consort, "train", *line)
        return seconds, result["best"]["score"]

    sides = {"MSST": msst, "Consort, settings": ours, "MSST, settings": msst_with_settings}
    rounds = []
    for seed in seeds:
        rounds.append({name: run(seed) for name, run in sides.items()})
        print(f"seed {seed}, seconds and SDR: {rounds[-1]}", flush=True)
    for name in sides:
        seconds, scores = zip(*(results[name] for results in rounds), strict=True)
        lead = statistics.median(results["MSST"][0] / results[name][0] for results in rounds)
        print(
            f"{name}: {statistics.median(seconds):.1f} s, {lead:.2f} times as fast as MSST; "
            f"SDR {statistics.mean(scores):.2f} dB ({min(scores):.2f} to {max(scores):.2f})"
        )


if __name__ == "__main__":
    jobs: dict[str, Any] = {"prepare": prepare, "compare": compare, "msst-with": msst_with}
    jobs[sys.argv[1]](*sys.argv[2:])
