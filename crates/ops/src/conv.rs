//! Two-dimensional convolution and its transpose.

use candle_core::{Result, Tensor};

use crate::{
    Traced,
    cpu::{self, conv::Geometry},
    kernels::fast_path,
    refuse,
};

/// How a kernel moves over its input, as `[along the height, along the width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvOptions {
    stride: [usize; 2],
    padding: [usize; 2],
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1, 1], padding: [0, 0] }
    }
}

impl ConvOptions {
    /// The distance between the kernel's positions; 1 by default.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// The zeros added on each side; none by default.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }
}

/// Convolves `input` `[batch, in, height, width]` with `weight` `[out, in, rows, columns]`.
pub fn conv2d(input: &Traced, weight: &Traced, options: ConvOptions) -> Result<Traced> {
    let ConvOptions { stride, padding } = options;
    let (batch, in_channels, height, width) = input.value.dims4()?;
    let (out_channels, expected_channels, rows, columns) = weight.value.dims4()?;
    let (size, kernel) = ([height, width], [rows, columns]);
    let positions = |axis: usize| {
        let room = (size[axis] + 2 * padding[axis]).checked_sub(kernel[axis])?;
        Some(room.checked_div(stride[axis])? + 1)
    };
    let (Some(out_height), Some(out_width), true) =
        (positions(0), positions(1), in_channels == expected_channels)
    else {
        return misfit("conv2d", input, weight, options);
    };
    let (in_size, out_size) = (size, [out_height, out_width]);
    let geometry =
        Geometry { batch, in_channels, out_channels, in_size, out_size, kernel, stride, padding };

    let Some(isa) = fast_path(&[&input.value, &weight.value]) else {
        return input.tape().candle([input, weight], |[x, w]| plain(&geometry, x, w));
    };
    let (x, w) = (input.detach(), weight.detach());
    let output = cpu::conv::forward(isa, &geometry, &x, &w)?;
    input.tape().record(&[input, weight], output, move |gradient, wanted| {
        let of_input = || cpu::conv::adjoint(isa, &geometry, gradient, &w);
        let of_weight = || cpu::conv::weight_gradient(isa, &geometry, &x, gradient);
        Ok(vec![wanted[0].then(of_input).transpose()?, wanted[1].then(of_weight).transpose()?])
    })
}

/// The adjoint of [`conv2d`]: spreads `input` `[batch, in, height, width]` through `weight`
/// `[in, out, rows, columns]`.
pub fn conv_transpose2d(input: &Traced, weight: &Traced, options: ConvOptions) -> Result<Traced> {
    let ConvOptions { stride, padding } = options;
    // The geometry is that of the convolution being transposed, so "out" is this op's input.
    let (batch, out_channels, height, width) = input.value.dims4()?;
    let (expected_channels, in_channels, rows, columns) = weight.value.dims4()?;
    let (out_size, kernel) = ([height, width], [rows, columns]);
    let extent = |axis: usize| {
        let padded = out_size[axis].checked_sub(1)? * stride[axis] + kernel[axis];
        padded.checked_sub(2 * padding[axis]).filter(|&size| size > 0 && stride[axis] > 0)
    };
    let (Some(in_height), Some(in_width), true) =
        (extent(0), extent(1), out_channels == expected_channels)
    else {
        return misfit("conv_transpose2d", input, weight, options);
    };
    let in_size = [in_height, in_width];
    let geometry =
        Geometry { batch, in_channels, out_channels, in_size, out_size, kernel, stride, padding };

    let Some(isa) = fast_path(&[&input.value, &weight.value]) else {
        return input.tape().candle([input, weight], |[x, w]| plain_transposed(&geometry, x, w));
    };
    let (x, w) = (input.detach(), weight.detach());
    let output = cpu::conv::adjoint(isa, &geometry, &x, &w)?;
    input.tape().record(&[input, weight], output, move |gradient, wanted| {
        let of_input = || cpu::conv::forward(isa, &geometry, gradient, &w);
        let of_weight = || cpu::conv::weight_gradient(isa, &geometry, gradient, &x);
        Ok(vec![wanted[0].then(of_input).transpose()?, wanted[1].then(of_weight).transpose()?])
    })
}

fn misfit(op: &str, input: &Traced, weight: &Traced, options: ConvOptions) -> Result<Traced> {
    refuse!(
        "{op}: input {:?} does not fit weight {:?} with {options:?}",
        input.dims(),
        weight.dims()
    )
}

/// Gathers each patch and multiplies it by the weights. Candle's own convolution cannot take a
/// different stride on each axis.
fn plain(geometry: &Geometry, input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let [rows, columns] = geometry.padding;
    let padded = input.pad_with_zeros(2, rows, rows)?.pad_with_zeros(3, columns, columns)?;
    let patches = padded.flatten_from(2)?.contiguous()?.index_select(&taps(geometry, input)?, 2)?;
    let patches = patches.reshape((geometry.batch, geometry.patch_len(), ()))?;
    weight.flatten_from(1)?.broadcast_matmul(&patches)?.reshape(&geometry.out_dims())
}

fn plain_transposed(geometry: &Geometry, input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let Geometry { batch, in_channels, in_size, padding, .. } = *geometry;
    let [height, width] = [0, 1].map(|axis| in_size[axis] + 2 * padding[axis]);
    let spreading = weight.flatten_from(1)?.t()?.contiguous()?;
    let patches = spreading.broadcast_matmul(&input.flatten_from(2)?.contiguous()?)?;
    Tensor::zeros((batch, in_channels, height * width), input.dtype(), input.device())?
        .index_add(&taps(geometry, input)?, &patches.reshape((batch, in_channels, ()))?, 2)?
        .reshape((batch, in_channels, height, width))?
        .narrow(2, padding[0], in_size[0])?
        .narrow(3, padding[1], in_size[1])
}

/// For each tap of the kernel and then each output pixel, the place it reads in a padded plane.
fn taps(geometry: &Geometry, like: &Tensor) -> Result<Tensor> {
    let Geometry { in_size, out_size, kernel, stride, padding, .. } = *geometry;
    let grid = |[rows, columns]: [usize; 2]| {
        (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
    };
    let padded_width = in_size[1] + 2 * padding[1];
    let places = grid(kernel).flat_map(|(tap_row, tap_column)| {
        grid(out_size).map(move |(row, column)| {
            ((row * stride[0] + tap_row) * padded_width + column * stride[1] + tap_column) as u32
        })
    });
    Tensor::from_iter(places, like.device())
}
