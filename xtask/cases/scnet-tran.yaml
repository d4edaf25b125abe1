audio: {chunk_size: 3000, num_channels: 2, sample_rate: 16000}
training: {instruments: [a, b], target_instrument: null}
inference: {batch_size: 1, num_overlap: 2}
model:
  {sources: [a, b], audio_channels: 2, dims: [4, 8, 16], nfft: 512, hop_size: 128, win_size: 512, compress: 2,
   num_dplayer: 2, tran_depth: 2, tran_heads: 2, tran_dim_head: 8, tran_rotary_embedding_dim: 4}
