"""Separates a song with a released model in its upstream project, for `cargo xtask released`.

released.py SONG OUT TYPE WEIGHTS CONFIG    uses MSST, and writes OUT/STEM.wav
released.py SONG OUT NAME                   uses Demucs, which finds the model in Hugging Face's cache
"""

import sys
from pathlib import Path

import numpy as np
import on_cpu
import soundfile
import torch
from demucs.api import Separator
from msst.utils.model_utils import demix
from msst.utils.settings import get_model_from_config


def with_demucs(song: np.ndarray, name: str) -> dict[str, np.ndarray]:
    stems = Separator(name, device="cpu", shifts=0).separate_tensor(torch.tensor(song))[1]
    return {stem: audio.numpy() for stem, audio in stems.items()}


def with_msst(song: np.ndarray, kind: str, weights: str, path: str) -> dict[str, np.ndarray]:
    on_cpu.prepare(kind)
    model, config = get_model_from_config(kind, path)
    state = torch.load(weights, map_location="cpu", weights_only=True)
    for wrapper in ["model_state_dict", "state_dict", "state"]:
        state = state.get(wrapper, state)
    model.load_state_dict(state)
    config.inference.num_overlap, config.inference.batch_size = 2, 1
    config.training.use_amp = False
    normalises = config.inference.get("normalize", False)
    mean, std = (song.mean(), song.mean(0).std()) if normalises else (0.0, 1.0)
    stems = demix(config, model.eval(), (song - mean) / std, torch.device("cpu"), kind)
    return {stem: audio * std + mean for stem, audio in stems.items()}


def main(song_path: str, out: str, *model: str) -> None:
    song, sample_rate = soundfile.read(song_path, dtype="float32")
    stems = with_demucs(song.T, *model) if len(model) == 1 else with_msst(song.T, *model)
    Path(out).mkdir()
    for stem, audio in stems.items():
        soundfile.write(Path(out, f"{stem}.wav"), audio.T, sample_rate, subtype="FLOAT")


if __name__ == "__main__":
    main(*sys.argv[1:])
