audio: {chunk_size: 44100, num_channels: 2, sample_rate: 44100, min_mean_abs: 0.0}
model:
  {sr: 44100, win: 20, feature_dim: 128, layer: 3}
training:
  {instruments: [guitar, backing], target_instrument: guitar, batch_size: 1, num_epochs: 1, num_steps: 7,
   optimizer: adam, lr: 0.0001, q: 0.95, coarse_loss_clip: true, use_amp: false}
augmentations: {enable: false}
inference: {batch_size: 1, num_overlap: 2}
