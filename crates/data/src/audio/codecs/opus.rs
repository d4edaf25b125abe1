//! Opus streams as their identification header (RFC 7845) describes them.

use opus_pure::{MAX_PACKET_SAMPLES, OpusMSDecoder};

use super::{Codec, Setup, vorbis};
use crate::AudioFormat;
use crate::audio::fault::{Fault, Result};
use crate::audio::fields::Endian;

/// Opus counts frames at this rate, whatever the encoder was given.
const SAMPLE_RATE: u32 = 48_000;

/// The setup and the frames of delay, from the header's fields after its signature and version.
pub(in crate::audio) fn setup(header: &[u8], endian: Endian) -> Result<(Setup, u64)> {
    let mut fields = endian.fields(header);
    let (channels, delay) = (fields.number(1)? as usize, fields.number(2)?);
    let gain = fields.skip(4)?.number(2)? as u16;
    let config = [&[channels as u8], &gain.to_le_bytes()[..], fields.rest].concat();
    let format = AudioFormat { sample_rate: SAMPLE_RATE, channels };
    Ok((Setup { codec: Codec::Opus, format, config, packet_frames: None }, delay))
}

pub(super) fn packet_frames(packet: &[u8]) -> Result<usize> {
    opus_pure::packet::samples_48k(packet).map_err(Fault::malformed)
}

pub(super) struct Opus {
    decoder: OpusMSDecoder,
    /// For each channel in WAV's order, its place in the decoder's output.
    places: Vec<usize>,
    interleaved: Vec<f32>,
}

impl Opus {
    /// `config` is the header's channel count, its gain in little-endian and its channel mapping.
    pub(super) fn new(config: &[u8]) -> Result<Self> {
        let mut fields = Endian::Little.fields(config);
        let channels = fields.number(1)? as usize;
        let (gain, family) = (fields.number(2)? as i16, fields.number(1)? as u8);
        let unusual = || Fault::unsupported("Opus with an ambisonic or custom channel mapping");
        let mut decoder =
            OpusMSDecoder::new(SAMPLE_RATE as i32, channels, family).map_err(|_| unusual())?;
        decoder.streams_mut().iter_mut().for_each(|stream| stream.gain_q8 = gain.into());
        let mut places: Vec<_> =
            (0..channels).map(|channel| vorbis::place_of_channel(channel, channels)).collect();
        if family != 0 {
            // The decoder assumes the usual mapping of streams to channels, which a file need not have.
            let layout = decoder.layout();
            if fields.take(2)? != [layout.nb_streams as u8, layout.nb_coupled_streams as u8] {
                return Err(unusual());
            }
            let mapping = fields.take(channels)?;
            for place in &mut places {
                let found = layout.mapping.iter().position(|&coded| coded == mapping[*place]);
                *place = found.ok_or_else(unusual)?;
            }
        }
        Ok(Self { decoder, places, interleaved: vec![0.0; MAX_PACKET_SAMPLES * channels] })
    }

    pub(super) fn decode(&mut self, packet: &[u8], planes: &mut [Vec<f32>]) -> Result<()> {
        let frames = packet_frames(packet)?;
        self.decoder.decode(packet, frames, &mut self.interleaved).map_err(Fault::malformed)?;
        for (plane, &place) in planes.iter_mut().zip(&self.places) {
            let decoded = self.interleaved.chunks_exact(self.places.len()).take(frames);
            plane.clear();
            plane.extend(decoded.map(|frame| frame[place]));
        }
        Ok(())
    }
}
