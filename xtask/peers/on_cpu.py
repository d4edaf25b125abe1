"""Lets MSST build BandIt and BS-Mamba2 on a CPU with today's PyTorch.

on_cpu.py SCRIPT JOB TYPE ...    runs a script whose second argument may be a model type

BS-Mamba2 needs the Python files of `mamba-ssm`. Its GPU kernels are replaced with the references
that its authors give in plain PyTorch.
"""

import runpy
import sys
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.nn.functional import pad, softplus

CHUNK_STEPS = 64


def prepare(model_type: str) -> None:
    if model_type == "bandit":
        vars(torch.jit)["script"] = lambda module: module
    if model_type == "bs_mamba2":
        use_reference_mamba()


def use_reference_mamba() -> None:
    for unused in (
        "selective_scan_cuda",
        "mamba_ssm.modules.mamba3",
        "mamba_ssm.utils.generation",
        "mamba_ssm.utils.hf",
    ):
        sys.modules[unused] = MagicMock(GenerationMixin=object)
    from mamba_ssm.modules import mamba2
    from mamba_ssm.modules.ssd_minimal import ssd_minimal_discrete
    from mamba_ssm.ops.triton import layer_norm, layernorm_gated

    def scan(x: Any, dt: Any, rates: Any, b: Any, c: Any, **options: Any) -> Any:
        steps, dt = x.shape[1], softplus(dt + options["dt_bias"])
        operands = [x * dt[..., None], dt * rates, b, c]
        padded = [
            pad(part, [0, 0] * (part.dim() - 2) + [0, -steps % CHUNK_STEPS]) for part in operands
        ]
        return ssd_minimal_discrete(*padded, CHUNK_STEPS)[0][:, :steps] + options["D"][:, None] * x

    def norm(self: Any, x: Any) -> Any:
        return layer_norm.rms_norm_ref(x, self.weight, None, eps=self.eps)

    def gated_norm(self: Any, x: Any, z: Any) -> Any:
        return layernorm_gated.rms_norm_ref(
            x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate
        )

    mamba2.mamba_chunk_scan_combined = scan
    mamba2.Mamba2.use_mem_eff_path = property(lambda _: False, lambda *_: None)
    layer_norm.RMSNorm.forward, layernorm_gated.RMSNorm.forward = norm, gated_norm


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    prepare(sys.argv[2])
    runpy.run_path(sys.argv[0], run_name="__main__")
