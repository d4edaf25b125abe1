audio: {chunk_size: 66048, num_channels: 2, sample_rate: 44100, min_mean_abs: 0.0}
model:
  {dim: 192, depth: 2, time_conformer_depth: 1, freq_conformer_depth: 1, num_bands: 60,
   stereo: true, num_stems: 1, attn_dropout: 0.0, ff_dropout: 0.0, mask_estimator_depth: 2}
training:
  {instruments: [guitar, backing], target_instrument: guitar, batch_size: 1, num_epochs: 1, num_steps: 7,
   optimizer: adam, lr: 0.0001, q: 0.95, coarse_loss_clip: true, use_amp: false}
# The peer's script gives only the RoFormers their own loss.
loss: {names: [masked]}
augmentations: {enable: false}
inference: {batch_size: 1, num_overlap: 2}
