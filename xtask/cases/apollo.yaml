audio: {chunk_size: 3000, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b], target_instrument: a}
inference: {batch_size: 1, num_overlap: 2}
model:
  {sr: 22050, win: 16, feature_dim: 32, layer: 2}
