audio: {chunk_size: 2700, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {dim: 32, depth: 1, module_type: mamba2, stereo: true, num_stems: 2, heads: 2, dim_head: 8,
   freqs_per_bands: !!python/tuple [9, 40, 976], multi_stft_resolutions_window_sizes: !!python/tuple [2048, 512],
   stft_hop_length: 20}
