audio: {chunk_size: 4001, num_channels: 1, sample_rate: 8000}
training: {instruments: [a, b, c], target_instrument: null, samplerate: 8000, segment: 1, channels: 1}
inference: {batch_size: 1, num_overlap: 2}
model: hdemucs
hdemucs:
  {channels: 8, channels_time: 16, growth: 1, nfft: 256, depth: 5, norm_starts: 1, dconv_mode: 3, dconv_attn: 1,
   dconv_lstm: 3, dconv_comp: 2, dconv_depth: 1, context: 2, context_enc: 1, time_stride: 4, freq_emb: 0}
