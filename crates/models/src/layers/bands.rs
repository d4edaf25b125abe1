//! A small network for each frequency band. The layers of all bands run as one grouped matrix product.

use candle_core::Result;
use consort_ops::{Activation, LinearOptions, Traced, glu};

use super::{Linear, Linears};

/// A norm of which several run as one op.
pub(crate) trait SideBySide: Sized {
    /// Splits the input's features into consecutive slices, and applies one of `norms` to each.
    fn side_by_side(norms: &[Self], input: &Traced) -> Result<Traced>;
}

/// No norm.
impl SideBySide for () {
    fn side_by_side(_: &[Self], input: &Traced) -> Result<Traced> {
        Ok(input.clone())
    }
}

/// For each band, a norm and then linear layers with a tanh between them.
pub(crate) struct BandLayers<N> {
    norms: Vec<N>,
    layers: Vec<Linears>,
    /// For a final GLU, the indices that reorder the last layer's outputs: all values, then all gates.
    halves: Option<Vec<usize>>,
}

impl<N: SideBySide> BandLayers<N> {
    /// Takes each band's norm and layers. All bands have the same number of layers.
    pub(crate) fn new(bands: impl IntoIterator<Item = Result<(N, Vec<Linear>)>>) -> Result<Self> {
        let (mut norms, mut layers) = (Vec::new(), Vec::new());
        for band in bands {
            let (norm, linears) = band?;
            norms.push(norm);
            layers.resize_with(linears.len(), || Linears(Vec::new()));
            layers.iter_mut().zip(linears).for_each(|(all, linear)| all.0.push(linear));
        }
        Ok(Self { norms, layers, halves: None })
    }

    /// Ends each band's network with a GLU, which halves its outputs.
    pub(crate) fn with_glu(self) -> Self {
        let (mut values, mut gates) = (Vec::new(), Vec::new());
        for linear in self.layers.last().into_iter().flat_map(|last| &last.0) {
            let (start, width) = (2 * values.len(), linear.weight.dims()[0] / 2);
            values.extend(start..start + width);
            gates.extend(start + width..start + 2 * width);
        }
        Self { halves: Some([values, gates].concat()), ..self }
    }

    /// Takes and gives `[batch, frames, features of all bands]`.
    pub(crate) fn forward(&self, bands: &Traced) -> Result<Traced> {
        let (mut x, mut options) = (N::side_by_side(&self.norms, bands)?, LinearOptions::default());
        for layer in &self.layers {
            x = layer.forward(&x, options)?;
            options = options.input_activation(Activation::Tanh);
        }
        self.halves.as_ref().map_or(Ok(x.clone()), |halves| glu(&x.select(2, halves)?, 2))
    }
}

/// For each of `bins`, 1 over the number of `bands` that have it, which averages their masks.
pub(crate) fn band_shares(bands: &[Vec<usize>], bins: usize) -> Vec<f32> {
    let mut counts = vec![0f32; bins];
    bands.iter().flatten().for_each(|&bin| counts[bin] += 1.0);
    counts.into_iter().map(|count| count.max(1.0).recip()).collect()
}
