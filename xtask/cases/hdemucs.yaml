# Hybrid Demucs v3, with enough frames that its LSTMs take them in pieces.
audio: {chunk_size: 16000, num_channels: 2, sample_rate: 8000}
training: {instruments: [vocals, other], target_instrument: null, samplerate: 8000, segment: 2, channels: 2}
inference: {batch_size: 1, num_overlap: 2}
model: hdemucs
hdemucs: {channels: 4, nfft: 256, depth: 4, norm_starts: 2, norm_groups: 2, dconv_attn: 2, dconv_lstm: 2, dconv_comp: 2}
