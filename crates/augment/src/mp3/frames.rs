//! Decoding the bare MP3 frames that LAME has just written.

use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::packet::PacketRef;
use symphonia::core::units::{Duration, Timestamp};
use symphonia::default::codecs::MpaDecoder;

use super::BITRATES;
use super::lame::Encoded;

/// Frames by which the decoder's filter bank is late.
const DECODER_DELAY: usize = 529;
/// By a header's index less one. MPEG-2, below 32 kHz, has the first 14 of `BITRATES`.
const MPEG1_BITRATES: [u16; 14] = [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];

/// Overwrites `channels`, which are what was encoded, with what comes back.
pub(super) fn decode(
    encoded: &Encoded,
    sample_rate: u32,
    channels: &mut [&mut [f32]],
) -> Result<(), String> {
    let unreadable = |cause| format!("LAME's output does not decode: {cause}");
    let mut parameters = AudioCodecParameters::new();
    parameters.for_codec(CODEC_ID_MP3);
    let mut decoder =
        MpaDecoder::try_new(&parameters, &AudioDecoderOptions::default()).map_err(unreadable)?;
    let (mut bytes, mut planes) = (&encoded.bytes[..], Vec::<Vec<f32>>::new());
    let (mut late, mut done) = (encoded.delay + DECODER_DELAY, 0);
    while done < channels[0].len() {
        let split = frame_bytes(bytes, sample_rate).and_then(|size| bytes.split_at_checked(size));
        let (frame, rest) = split.ok_or("LAME's output ends early")?;
        let packet = PacketRef::new(0, Timestamp::ZERO, Duration::ZERO, frame);
        let audio = decoder.decode_ref(&packet).map_err(unreadable)?;
        audio.copy_to_vecs_planar(&mut planes);
        let skipped = late.min(audio.frames());
        let taken = (audio.frames() - skipped).min(channels[0].len() - done);
        for (channel, plane) in channels.iter_mut().zip(&planes) {
            channel[done..][..taken].copy_from_slice(&plane[skipped..][..taken]);
        }
        (bytes, late, done) = (rest, late - skipped, done + taken);
    }
    Ok(())
}

/// The size of the frame that `bytes` begin with.
fn frame_bytes(bytes: &[u8], sample_rate: u32) -> Option<usize> {
    let (bitrates, frames) =
        if sample_rate >= 32000 { (&MPEG1_BITRATES[..], 1152) } else { (&BITRATES[..14], 576) };
    let flags = usize::from(*bytes.get(2)?);
    let (bitrate, padding) = (bitrates.get((flags >> 4).checked_sub(1)?)?, flags >> 1 & 1);
    Some(frames / 8 * 1000 * usize::from(*bitrate) / sample_rate as usize + padding)
}
