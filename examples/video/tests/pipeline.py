"""Saves a tiny random Stable Diffusion pipeline, and what diffusers computes with it.

python pipeline.py FOLDER. The test `a_pipeline_gives_what_diffusers_does` reads that folder.
"""

import json
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

PROMPT = "The DOG's  café, in 42 frames ...2x"
MERGES = [("t", "h"), ("th", "e</w>"), ("d", "o"), ("do", "g</w>"), (".", "."), ("'", "s</w>")]


def main(folder: Path) -> None:
    torch.manual_seed(0)
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(it + "</w>" for it in letters), *("".join(it) for it in MERGES)]
    vocab = {it: at for at, it in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    text = CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=3,
        max_position_embeddings=32,
        bos_token_id=len(vocab) - 2,
        eos_token_id=len(vocab) - 1,
    )
    pipeline = StableDiffusionPipeline(
        vae=AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 16],
            norm_num_groups=4,
        ),
        text_encoder=CLIPTextModel(text).eval(),
        tokenizer=CLIPTokenizer(vocab=vocab, merges=MERGES, model_max_length=32),
        unet=UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=[16, 32],
            norm_num_groups=4,
            attention_head_dim=2,
            cross_attention_dim=24,
            sample_size=8,
        ),
        scheduler=DDIMScheduler(
            beta_schedule="scaled_linear",
            beta_start=0.00085,
            beta_end=0.012,
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder)

    # The same tokenizer, in the files that Stable Diffusion 1 was published with.
    older = folder / "older_tokenizer"
    older.mkdir(exist_ok=True)
    (older / "vocab.json").write_text(json.dumps(vocab))
    (older / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, MERGES)]))
    (older / "tokenizer_config.json").write_text('{"pad_token": "<|endoftext|>"}')

    frames, noise = torch.rand(3, 3, 16, 24) * 2 - 1, torch.randn(1, 4, 8, 12)
    with torch.no_grad():
        moments = pipeline.vae.encode(frames).latent_dist.parameters
        states = pipeline.encode_prompt(PROMPT, "cpu", 1, False)[0][0]
        latents = pipeline(
            PROMPT, 16, 24, 5, guidance_scale=3, latents=noise, output_type="latent"
        ).images
        picture = pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample
    results = {
        "frames": frames,
        "moments": moments,
        "states": states,
        "noise": noise,
        "picture": picture,
    }
    save_file({name: it.contiguous() for name, it in results.items()}, folder / "case.safetensors")
    (folder / "prompt.txt").write_text(PROMPT, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
