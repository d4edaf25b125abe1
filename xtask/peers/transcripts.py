"""Compares Consort's transcripts with those of `transformers`, and the time that each takes.

Usage: transcripts.py XTASK SIZE LIST    XTASK is a release build; LIST has `path|text` lines
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import soundfile
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

RATE, THREADS, TOKENS_PER_SEC = 16_000, 2, 30


def theirs(size: str, paths: list[Path]) -> tuple[list[str], float]:
    name, texts = f"openai/whisper-{size}", []
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()
    start = time.perf_counter()
    for path in paths:
        audio = soundfile.read(path, dtype="float32")[0]
        features = processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        most = min(444, TOKENS_PER_SEC + TOKENS_PER_SEC * len(audio) // RATE)
        with torch.inference_mode():
            # Encoding first spares `generate` a second pass to detect the language.
            encoded = model.model.encoder(features)
            tokens = model.generate(encoder_outputs=encoded, task="transcribe", max_new_tokens=most)
        texts.append(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())
    return texts, time.perf_counter() - start


def main(xtask: str, size: str, listing: str) -> None:
    torch.set_num_threads(THREADS)
    lines = Path(listing).read_text().splitlines()
    paths = [Path(listing).parent / line.split("|")[0] for line in lines]
    ours = json.loads(subprocess.check_output([xtask, "time-recognition", size, *paths]))
    texts, seconds = theirs(size, paths)
    pairs = zip(paths, ours["texts"], texts, strict=True)
    differing = [(path.name, found, wanted) for path, found, wanted in pairs if found != wanted]
    print(*differing, f"{len(paths) - len(differing)} of {len(paths)} are equal", sep="\n")
    print(f"Consort {ours['seconds']:.1f} s, transformers {seconds:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
