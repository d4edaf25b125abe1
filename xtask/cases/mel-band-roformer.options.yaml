audio: {chunk_size: 3001, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b, c], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {dim: 12, depth: 2, stereo: true, num_stems: 3, linear_transformer_depth: 1, time_transformer_depth: 1, dim_head: 6,
   heads: 2, attn_dropout: 0, ff_dropout: 0, num_bands: 13, sample_rate: 16000, stft_n_fft: 512, stft_hop_length: 100,
   stft_win_length: 512, skip_connection: true, match_input_audio_length: true,
   multi_stft_resolutions_window_sizes: !!python/tuple [1024]}
