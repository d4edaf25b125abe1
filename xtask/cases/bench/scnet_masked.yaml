audio: {chunk_size: 132300, num_channels: 2, sample_rate: 44100, min_mean_abs: 0.0}
model:
  {sources: [guitar, backing], audio_channels: 2, dims: [4, 32, 64, 128], num_dplayer: 6}
training:
  {model_type: scnet_masked, instruments: [guitar, backing], target_instrument: null, batch_size: 1, num_epochs: 1, num_steps: 7,
   optimizer: adam, lr: 0.0001, q: 0.95, coarse_loss_clip: true, use_amp: false}
augmentations: {enable: false}
inference: {batch_size: 1, num_overlap: 2}
