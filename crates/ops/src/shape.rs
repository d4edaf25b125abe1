//! Ops that move elements without changing them.

use candle_core::{Result, Tensor};

use crate::{Traced, cpu, kernels::fast_path, refuse};

impl Traced {
    /// The same elements under another shape.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        let original = self.dims().to_vec();
        self.tape().record(&[self], self.value.reshape(dims)?, move |gradient, _| {
            Ok(vec![Some(gradient.reshape(original)?)])
        })
    }

    /// Reorders the dimensions: dimension `i` of the result is dimension `order[i]` of this value.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let permuted = self.value.permute(order)?.contiguous()?;
        let mut inverse = vec![0; order.len()];
        for (to, &from) in order.iter().enumerate() {
            inverse[from] = to;
        }
        self.tape().record(&[self], permuted, move |gradient, _| {
            Ok(vec![Some(gradient.permute(inverse)?.contiguous()?)])
        })
    }

    /// Joins values along `dim`, the one dimension in which they may differ.
    pub fn concat(parts: &[&Self], dim: usize) -> Result<Self> {
        let Some(first) = parts.first() else { refuse!("concat needs at least one value") };
        let fits = |part: &&Self| {
            let (dims, expected) = (part.dims(), first.dims());
            dim < dims.len()
                && dims.len() == expected.len()
                && (0..dims.len()).all(|index| index == dim || dims[index] == expected[index])
        };
        if !parts.iter().all(fits) {
            let shapes: Vec<_> = parts.iter().map(|part| part.dims()).collect();
            refuse!("cannot join shapes {shapes:?} along dimension {dim}");
        }

        let values: Vec<&Tensor> = parts.iter().map(|part| &part.value).collect();
        let is_fast = fast_path(&values).is_some();
        let joined = match is_fast {
            true => cpu::copy::concat(&values, dim)?,
            false => Tensor::cat(&values, dim)?,
        };
        let sizes: Vec<usize> = parts.iter().map(|part| part.dims()[dim]).collect();
        first.tape().record(parts, joined, move |gradient, wanted| {
            let mut start = 0;
            let mut gradients = Vec::new();
            for (size, &is_wanted) in sizes.into_iter().zip(wanted) {
                let part = || match is_fast {
                    true => cpu::copy::narrow(gradient, dim, start, size),
                    false => gradient.narrow(dim, start, size),
                };
                gradients.push(is_wanted.then(part).transpose()?);
                start += size;
            }
            Ok(gradients)
        })
    }
}
