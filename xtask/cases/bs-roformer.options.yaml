audio: {chunk_size: 3001, num_channels: 1, sample_rate: 8000}
training: {instruments: [a, b], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {dim: 12, depth: 3, stereo: false, num_stems: 2, linear_transformer_depth: 1, dim_head: 6, heads: 2,
   stft_n_fft: 128, stft_hop_length: 40, stft_win_length: 100, stft_normalized: true, zero_dc: false,
   mask_estimator_depth: 3, mlp_expansion_factor: 1, skip_connection: true, multi_stft_normalized: true,
   multi_stft_hop_size: 50, multi_stft_resolutions_window_sizes: !!python/tuple [256, 64],
   freqs_per_bands: !!python/tuple [3, 5, 20, 37]}
