audio: {chunk_size: 3072, num_channels: 1, sample_rate: 8000}
training: {instruments: [a, b, c], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {sources: [a, b, c], audio_channels: 1, dims: [2, 6, 10], nfft: 512, hop_size: 128, win_size: 400, normalized: false,
   band_SR: [0.225, 0.372, 0.403], band_stride: [1, 3, 8], band_kernel: [5, 3, 8], conv_depths: [1, 0, 2],
   compress: 3, conv_kernel: 5, num_dplayer: 4, expand: 2}
