audio: {chunk_size: 66150, num_channels: 2, sample_rate: 44100, min_mean_abs: 0.0}
kwargs:
  {in_channels: 1, pad_mode: reflect,
   stems: [guitar, backing], n_bands: 64, n_sqm_modules: 2, emb_dim: 128, rnn_dim: 256, rnn_type: GRU}
training:
  {instruments: [guitar, backing], target_instrument: null, batch_size: 1, num_epochs: 1, num_steps: 7,
   optimizer: adam, lr: 0.0001, q: 0.95, coarse_loss_clip: true, use_amp: false}
augmentations: {enable: false}
inference: {batch_size: 1, num_overlap: 2}
