audio: {chunk_size: 4000, num_channels: 2, sample_rate: 8000}
training: {instruments: [a, b, c], target_instrument: null, samplerate: 8000, segment: 0.5, channels: 2}
inference: {batch_size: 1, num_overlap: 2}
model: htdemucs
htdemucs:
  {channels: 8, nfft: 512, depth: 2, num_subbands: 2, rewrite: false, norm_starts: 1, dconv_mode: 2, dconv_comp: 4,
   t_layers: 2, t_heads: 2, t_cross_first: true, t_norm_first: false, t_norm_in: false, t_norm_in_group: true,
   t_group_norm: true, t_layer_scale: false, t_weight_pos_embed: 0.5, t_max_period: 100.0}
