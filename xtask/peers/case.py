"""Makes a conformance case from a tiny MSST config, with MSST's own model and inference.

case.py OUT CONFIG...    writes OUT/<config's name>; the name's first part is the model type
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import on_cpu
import soundfile
import torch
from msst.utils.model_utils import demix
from msst.utils.settings import get_model_from_config
from safetensors.torch import save_file

BATCH, STEPS, LEARNING_RATE, SONG_CHUNKS = 2, 5, 1e-3, 2.7


class MonoAsStereo(torch.nn.Module):
    """MSST's inference makes a mono song stereo, even for a model that takes one channel."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, mixture: torch.Tensor) -> torch.Tensor:
        return self.model(mixture[:, :1]).repeat(1, 1, 2, 1)


def loss_of(model: Any, kind: str, mixture: torch.Tensor, stems: torch.Tensor) -> torch.Tensor:
    if any(name in kind for name in ("roformer", "conformer", "mamba")):
        return model(mixture, stems)
    return torch.nn.functional.mse_loss(model(mixture).reshape(stems.shape), stems)


def write_separation(folder: Path, model: Any, config: Any, kind: str) -> None:
    audio = config.audio
    song = 0.1 * torch.randn(audio.num_channels, int(SONG_CHUNKS * audio.chunk_size)).numpy()
    network = MonoAsStereo(model) if audio.num_channels == 1 else model
    stems = demix(config, network.eval(), song, torch.device("cpu"), kind)
    files = {"song/song": song} | {f"separated/{name}": stem for name, stem in stems.items()}
    for name, samples in files.items():
        path = folder / f"{name}.wav"
        path.parent.mkdir(exist_ok=True)
        soundfile.write(
            path, np.atleast_2d(samples)[: len(song)].T, audio.sample_rate, subtype="FLOAT"
        )


def write_case(folder: Path, path: Path) -> None:
    torch.manual_seed(0)
    kind = folder.name.split(".")[0].replace("-", "_").replace("hdemucs", "htdemucs")
    on_cpu.prepare(kind)
    model, config = get_model_from_config(kind, str(path))
    # Perturb biases and scales: zeros would hide whole branches, and equal values a swap.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (parameter.dim() == 1 or name.endswith("pope_embed.bias")):
            parameter.data += 0.2 * torch.randn_like(parameter)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, folder / "config.yaml")
    torch.save(model.state_dict(), folder / "model.ckpt")
    write_separation(folder, model, config, kind)

    audio, names = config.audio, config.training.instruments
    stems = 0.1 * torch.randn(BATCH, len(names), audio.num_channels, audio.chunk_size)
    mixture = stems.sum(1)
    tensors = {"input.mixture": mixture, "input.stems": stems}
    if target := config.training.target_instrument:
        stems = stems[:, [names.index(target)]]
    tensors["output"] = model.train()(mixture).reshape(stems.shape)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE), []
    for step in range(STEPS):
        loss = loss_of(model, kind, mixture, stems)
        loss.backward()
        for name, parameter in model.named_parameters():
            if step == 0 and parameter.grad is not None:
                tensors[f"grad.{name}"] = parameter.grad.clone()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    tensors["losses"] = torch.tensor(losses)
    dense = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(dense, folder / "case.safetensors")


if __name__ == "__main__":
    for config_path in map(Path, sys.argv[2:]):
        write_case(Path(sys.argv[1]) / config_path.stem, config_path)
