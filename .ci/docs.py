"""Checks the links of every Markdown file, and runs the guides' commands on tiny inputs.

Usage: docs.py CONSORT, where the examples' binaries are in the same folder as CONSORT.
This Python must be able to import `consort`.
"""

import json
import math
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GUIDES = ["README.md", "docs/*.md", "docs/guides/*.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MOISES = "moisesdb/moisesdb_v0.1"
TEXT = "That conference is full. Hello. All that is said in it."

# The guides' commands run as written, with settings appended that make them take seconds.
PRELUDE = r"""
set -eu
consort() {
    case "$*" in
        *"preset f5_"*) tiny="model.dim=16 model.depth=1 model.heads=2 model.dim_head=8
            model.text_dim=8 synthesis.steps=1" ;;
        *hifigan*) tiny="model.upsample_initial_channel=32 model.discriminator_channels=32
            audio.segment_size=1280 batch.global=2" ;;
        *pase*) tiny="data.chunk_size=7040 batch.global=4 batch.micro=4" ;;
        *"preset small"* | *"preset demo"* | *"preset denoiser"*) tiny="" ;;
        *--preset*) tiny="audio.chunk_size=16384 batch.global=2 inference.num_overlap=1" ;;
        "train --out"*) tiny="train.steps=3" ;;
        store*) tiny="encoder.layer=1" ;;
        speak* | edit*) tiny="synthesis.steps=2 synthesis.vocoder=none" ;;
        *) tiny="" ;;
    esac
    [ "$1" != train ] || tiny="train.steps=2 $tiny"
    for setting in $tiny; do set -- "$@" --set "$setting"; done
    "$CONSORT" "$@"
}
# The recipe guide's crate is the example `classifier`, which is built already.
cargo() {
    shift 3
    "${CONSORT%/*}/classifier" "$@"
}
"""

PYTHON_PRELUDE = """
import consort
train = consort.train
consort.train = lambda **flags: train(**flags | {"set": flags.get("set", {}) | {"train.steps": 2}})
"""

# Small models, in the places of the released ones that the guides start from.
MODELS = r"""
consort train --preset small --data songs/train --out made --set stems.names=vocals,bass,drums,other
consort export made --out model.ckpt
consort export made --out other.ckpt
consort train --preset f5_v1_base --data voice --out spoken
consort export spoken --out "$F5/F5TTS_v1_Base/model_1250000.safetensors"
"""


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and (not target.exists() or anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    return broken


def write_tone(path: Path, pitch: float) -> None:
    """Writes 1.5 s. Consort goes by a file's content, so the name may have any extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = [int(6000 * math.sin(pitch * index)) for index in range(24_000)]
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(struct.pack(f"<{len(samples)}h", *samples))


def cached_model(hub: Path, name: str) -> Path:
    """Makes a model's folder in a cache like Hugging Face's."""
    model = hub / f"models--{name.replace('/', '--')}"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text("tiny")
    return model / "snapshots/tiny"


def write_inputs(folder: Path) -> None:
    songs = ["songs/train/one", "songs/train/two", "songs/valid/three"]
    names = [
        f"{song}/{stem}.wav" for song in songs for stem in ["vocals", "bass", "drums", "other"]
    ]
    names += [f"guitar-songs/one/{stem}.wav" for stem in ["vocals", "guitar", "other"]]
    names += ["song.flac", "album/live/One.wav", "me.wav", "noise/hum.wav", "rooms/hall.wav"]
    names += ["anna.flac", "ben.flac", *(f"recordings/{number}.wav" for number in range(12))]
    speakers = [f"speech/{part}/{name}" for part in ["train", "valid"] for name in "ab"]
    classes = [f"{part}/{name}" for part in ["sounds", "others"] for name in ["low", "high"]]
    names += [f"daw/{song}/{song} - {part}.wav" for song in "ab" for part in ["Vox", "BV", "Kick"]]
    names += [
        f"dnr_v2/{split}/1/{stem}.wav"
        for split in ["tr", "cv"]
        for stem in ["mix", "music", "sfx", "speech"]
    ]
    names += [
        f"{MOISES}/{song}/{stem}/1.wav"
        for song in "ab"
        for stem in ["vocals", "drums", "bass", "wind"]
    ]
    for parent in [
        *speakers,
        *classes,
        "voices/anna",
        "voice/wavs",
        "pairs/clean",
        "pairs/noisy",
        "clips",
    ]:
        names += [f"{parent}/{number}.wav" for number in range(2)]
    for index, name in enumerate(names):
        write_tone(folder / name, 0.05 + 0.02 * index)
    for name in ["metadata.csv", "valid.csv", "few.csv"]:
        (folder / "voice" / name).write_text("".join(f"wavs/{n}.wav|{TEXT}\n" for n in range(2)))
    (folder / "lines.txt").write_text("Hello.\nAll is said.\n")
    for name, song in [("train.csv", songs[0]), ("valid.csv", songs[2])]:
        rows = "".join(f"{song},{stem},{song}/{stem}.wav\n" for stem in ["vocals", "other"])
        (folder / name).write_text("song,stem,path\n" + rows)
    for name in ["train/a", "train/b", "test/c"]:
        copy = folder / f"musdb18/{name}.stem.mp4"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "crates/data/tests/data/fixtures/tones.stem.mp4", copy)
    for song_folder in (folder / MOISES).iterdir():
        tracks = [{"id": "1", "extension": "wav", "trackType": "any"}]
        stems = [{"stemName": stem.name, "tracks": tracks} for stem in song_folder.iterdir()]
        (song_folder / "data.json").write_text(json.dumps({"stems": stems}))


def run(commands: str, folder: Path, variables: dict[str, str]) -> bool:
    result = subprocess.run(
        ["bash", "-c", PRELUDE + commands],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        print(result.stdout, result.stderr, sep="\n")
    return result.returncode == 0


def failed_guides(consort: Path, scratch: Path) -> list[str]:
    inputs, hub = scratch / "inputs", scratch / "hub"
    write_inputs(inputs)
    encoder = ROOT / "crates/recipes/tests/recipes/fixtures/wav2vec2"
    shutil.copytree(encoder, cached_model(hub, "facebook/wav2vec2-base-960h"))
    for size in ["base", "small"]:
        shutil.copytree(encoder.with_name("whisper"), cached_model(hub, f"openai/whisper-{size}"))
    variables = {
        "CONSORT": str(consort),
        "F5": str(cached_model(hub, "SWivid/F5-TTS")),
        "HF_HUB_CACHE": str(hub),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(scratch / "cache"),
    }
    if not run(MODELS, inputs, variables):
        return ["the models for the guides"]
    failed = []
    for page in sorted(page for pattern in GUIDES for page in ROOT.glob(pattern)):
        fenced = FENCE.findall(page.read_text())
        blocks = [code for language, code in fenced if language == "sh"]
        program = "".join(code for language, code in fenced if language == "python")
        # The README's Python downloads a model.
        if program and page.parent.name == "guides":
            blocks.append(shlex.join([sys.executable, "-c", PYTHON_PRELUDE + program]))
        print(f"{page.relative_to(ROOT)}: {len(blocks)} blocks", flush=True)
        folder = Path(shutil.copytree(inputs, scratch / page.stem))
        if not blocks or not run("".join(blocks), folder, variables):
            failed.append(f"{page.relative_to(ROOT)}: its commands fail, or it has none")
        shutil.rmtree(folder)
    return failed


def main(consort: str) -> None:
    listed = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True)
    problems = [link for name in listed.splitlines() for link in broken_links(ROOT / name)]
    with tempfile.TemporaryDirectory() as scratch:
        problems += failed_guides(Path(consort).resolve(), Path(scratch))
    if problems:
        sys.exit("the docs are broken:\n  " + "\n  ".join(problems))


if __name__ == "__main__":
    main(*sys.argv[1:])
