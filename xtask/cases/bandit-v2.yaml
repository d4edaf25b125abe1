audio: {chunk_size: 3000, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
kwargs:
  {in_channels: 1, stems: [a, b], n_bands: 9, n_sqm_modules: 2, emb_dim: 12, rnn_dim: 10, mlp_dim: 20,
   n_fft: 256, hop_length: 100, win_length: 256, rnn_type: GRU, pad_mode: reflect}
