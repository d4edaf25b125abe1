# A longer learning benchmark, on the songs that xtask/peers/learning.py prepares.
audio: {chunk_size: 8064, num_channels: 2, sample_rate: 11025, min_mean_abs: 0.001}
model:
  dim: 48
  depth: 2
  heads: 2
  dim_head: 32
  stereo: true
  num_stems: 2
  time_transformer_depth: 1
  freq_transformer_depth: 1
  freqs_per_bands: !!python/tuple [4, 4, 4, 4, 8, 8, 8, 8, 16, 16, 32, 48, 97]
  dim_freqs_in: 257
  stft_n_fft: 512
  stft_hop_length: 128
  stft_win_length: 512
  mask_estimator_depth: 2
  mlp_expansion_factor: 2
  multi_stft_resolutions_window_sizes: !!python/tuple [1024, 512, 256, 128]
  multi_stft_hop_size: 147
training:
  batch_size: 4
  gradient_accumulation_steps: 1
  grad_clip: 0
  instruments: [guitar, backing]
  target_instrument: null
  optimizer: adam
  lr: 0.001
  patience: 2
  reduce_factor: 0.95
  num_epochs: 1
  num_steps: 1200
  q: 0.95
  coarse_loss_clip: true
  use_amp: false
augmentations: {enable: true, loudness: true, loudness_min: 0.5, loudness_max: 1.5}
inference: {batch_size: 1, num_overlap: 2}
