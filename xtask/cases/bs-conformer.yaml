audio: {chunk_size: 3000, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {dim: 16, depth: 2, stereo: true, num_stems: 2, heads: 2, dim_head: 8,
   time_conformer_depth: 2, freq_conformer_depth: 1, linear_conformer_depth: 1, skip_connection: true, ff_mult: 3,
   conv_kernel_size: 9, freqs_per_bands: !!python/tuple [2, 2, 4, 8, 16, 32, 65],
   stft_n_fft: 256, stft_win_length: 256, stft_hop_length: 100, attn_dropout: 0.0, ff_dropout: 0.0,
   multi_stft_resolutions_window_sizes: !!python/tuple [512, 128], multi_stft_hop_size: 50}
