# A longer learning benchmark, on the songs that xtask/peers/learning.py prepares.
audio: {chunk_size: 8064, dim_f: 256, dim_t: 64, hop_length: 128, n_fft: 512, num_channels: 2, sample_rate: 11025,
  min_mean_abs: 0.001}
model: {act: gelu, bottleneck_factor: 4, growth: 16, norm: InstanceNorm, num_blocks_per_scale: 1, num_channels: 16,
  num_scales: 3, num_subbands: 2, scale: [2, 2]}
training:
  batch_size: 4
  gradient_accumulation_steps: 1
  grad_clip: 0
  instruments: [guitar, backing]
  target_instrument: null
  optimizer: adam
  lr: 0.002
  patience: 2
  reduce_factor: 0.95
  num_epochs: 1
  num_steps: 1200
  q: 0.95
  coarse_loss_clip: true
  use_amp: false
augmentations: {enable: true, loudness: true, loudness_min: 0.5, loudness_max: 1.5}
inference: {batch_size: 1, num_overlap: 2}
