//! The leaky ReLU whose slopes are learnt.

use candle_core::Result;

use crate::{
    Activation, ScaleShift, Traced, activate,
    cpu::{self, broadcast::Span},
    kernels::fast_path,
    profile, refuse, scale_shift,
};

/// `input` above zero, and below that its product with the one of `slopes` for its index in `dim`.
pub fn prelu(input: &Traced, dim: usize, slopes: &Traced) -> Result<Traced> {
    if slopes.dims() != [input.value.dim(dim)?] {
        refuse!("prelu: {slopes:?} does not fit dimension {dim} of {input:?}");
    }
    let Some(isa) = fast_path(&[&input.value, &slopes.value]) else {
        let above = activate(input, Activation::Relu)?;
        let below = input.add(&above.times(-1.0)?)?;
        return scale_shift(&below, dim, ScaleShift::default().scale(slopes).residual(&above));
    };
    let _timer = profile::time("prelu", input.dims());
    let (span, kept, own) = (Span::of(input.dims(), dim..dim + 1), input.kept(), slopes.detach());
    let output = cpu::prelu::sloped(isa, span, [&input.value, &input.value, &own])?;
    input.tape().record(&[input, slopes], output, move |gradient, _| {
        let input = kept.value()?;
        let below =
            cpu::elementwise::zip(
                isa,
                gradient,
                &input,
                |it, x| if x > 0.0 { 0.0 } else { it * x },
            )?;
        let of_slopes = cpu::broadcast::sum(isa, span, &below, None)?;
        drop(below);
        Ok(vec![Some(cpu::prelu::sloped(isa, span, [gradient, &input, &own])?), Some(of_slopes)])
    })
}
