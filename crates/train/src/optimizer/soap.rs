//! SOAP (Vyas and others, 2024): Adam in the eigenbasis of Shampoo's preconditioner, and AdamW for vectors and scalars.
//!
//! A convolution kernel counts as a matrix `[outputs, rest]`. Unlike the authors' code, the first bases come from
//! power iteration and not from `eigh`, and the first gradient updates the weight too.

use candle_core::{DType, Tensor, Var};
use consort_ops::{Elements, UpdateRule, matrix_product, orthonormal_rows, update_in_place};

use super::{Adam, Decay, Method, OptimizerSettings, Slots, Update, sgd::Descent};
use crate::{Result, average::Lerp};

/// Power iterations for the first bases. Later ones start from the last, and take one.
const FIRST_ITERATIONS: usize = 4;
/// The share of the mean eigenvalue that is added to all, so that directions without gradient stay independent.
const DAMPING: f64 = 1e-2;
/// The slots of each axis: the gradient's Gram matrix, and its eigenvectors as rows.
const AXES: [[&str; 2]; 2] = [["gram_rows", "basis_rows"], ["gram_columns", "basis_columns"]];

pub(super) struct Soap {
    adamw: Adam,
    frequency: u64,
    max_size: usize,
}

/// The shape of the state `slot` of a weight, if it is one of SOAP's square matrices.
pub(super) fn square_dims(slot: &str, weight: &Var) -> Option<[usize; 2]> {
    Some([sides(weight.dims())?[AXES.iter().position(|names| names.contains(&slot))?]; 2])
}

/// The rows and columns of a weight that counts as a matrix.
fn sides(dims: &[usize]) -> Option<[usize; 2]> {
    (dims.len() > 1).then(|| [dims[0], dims[1..].iter().product()])
}

impl Soap {
    pub(super) fn new(settings: &OptimizerSettings) -> Self {
        let (betas, eps) = (settings.betas.unwrap_or([0.95; 2]), settings.eps.unwrap_or(1e-8));
        Self {
            adamw: Adam { betas, eps, decay: Decay::new(settings) },
            frequency: settings.precondition_frequency.unwrap_or(10),
            max_size: settings.max_precond_dim.unwrap_or(1024),
        }
    }

    fn is_preconditioned(&self, size: usize) -> bool {
        (2..=self.max_size).contains(&size)
    }

    /// The number of values in the square matrices of a weight of shape `dims`.
    pub(super) fn squares_len(&self, dims: &[usize]) -> usize {
        let sizes = sides(dims).into_iter().flatten().filter(|&size| self.is_preconditioned(size));
        sizes.map(|size| 2 * size * size).sum()
    }

    /// `[gram, basis]` of each axis that is preconditioned.
    fn axes(&self, slots: &mut Slots, matrix: &Tensor) -> Result<Vec<(usize, [Var; 2])>> {
        let (dtype, device, mut axes) = (matrix.dtype(), matrix.device(), Vec::new());
        for (axis, [gram, basis]) in AXES.into_iter().enumerate() {
            let size = matrix.dim(axis)?;
            if self.is_preconditioned(size) {
                let gram = slots.get_or(gram, || Var::zeros((size, size), dtype, device))?;
                let basis =
                    slots.get_or(basis, || Var::from_tensor(&Tensor::eye(size, dtype, device)?))?;
                axes.push((axis, [gram, basis]));
            }
        }
        Ok(axes)
    }

    fn add_to_grams(&self, axes: &[(usize, [Var; 2])], gradient: &Tensor) -> Result<()> {
        for (axis, [gram, _]) in axes {
            let vectors = if *axis == 0 { gradient.clone() } else { gradient.t()? };
            let products = matrix_product(&vectors, &vectors.t()?)?;
            update_in_place(&Lerp(1.0 - self.adamw.betas[1]), [gram], [&products])?;
        }
        Ok(())
    }
}

impl Method for Soap {
    fn update(&self, update: Update) -> Result<()> {
        if update.weight.rank() < 2 || update.weight.elem_count() == 0 {
            return self.adamw.update(update);
        }
        let Update { weight, gradient, slots, lr, weight_decay } = update;
        let (matrix, moments) = (gradient.flatten_from(1)?, Adam::moments(slots, weight)?);
        let (axes, number) = (self.axes(slots, &matrix)?, slots.updates);
        if number == 1 {
            self.add_to_grams(&axes, &matrix)?;
            (0..FIRST_ITERATIONS).try_for_each(|_| refresh(&axes, &moments.second))?;
        }
        let rotated = |values: &Tensor, is_back: bool| {
            let mut values = values.detach().flatten_from(1)?;
            for (axis, [_, basis]) in &axes {
                let basis = if is_back { basis.detach().t()? } else { basis.detach() };
                values = match axis {
                    0 => matrix_product(&basis, &values)?,
                    _ => matrix_product(&values, &basis.t()?)?,
                };
            }
            values.reshape(weight.shape())
        };

        // The first moment is kept unrotated, so a new basis does not affect it.
        update_in_place(&Lerp(1.0 - self.adamw.betas[0]), [&moments.first], [gradient])?;
        let direction = Var::from_tensor(&rotated(&moments.first, false)?)?;
        let [first, second] = self.adamw.corrections(number);
        let rule =
            Normalize { share: 1.0 - self.adamw.betas[1], eps: self.adamw.eps * second.sqrt() };
        update_in_place(&rule, [&direction, &moments.second], [&rotated(gradient, false)?])?;
        let shrinkage = lr * weight_decay.unwrap_or(self.adamw.decay.amount);
        let descent = Descent { lr: lr * second.sqrt() / first, shrinkage };
        update_in_place(&descent, [weight], [&rotated(&direction, true)?])?;

        if number > 1 {
            self.add_to_grams(&axes, &matrix)?;
        }
        if number.is_multiple_of(self.frequency) {
            refresh(&axes, &moments.second)?;
        }
        Ok(())
    }
}

/// One power iteration on each basis. It sorts the basis by eigenvalue, and the second moment with it.
fn refresh(axes: &[(usize, [Var; 2])], second_moment: &Var) -> Result<()> {
    for (axis, [gram, basis]) in axes {
        let images = matrix_product(&basis.detach(), &gram.detach())?;
        let eigenvalues: Vec<f64> =
            (&images * basis.detach())?.sum(1)?.to_dtype(DType::F64)?.to_vec1()?;
        let mean = eigenvalues.iter().sum::<f64>() / eigenvalues.len() as f64;
        if !(mean as f32).is_normal() {
            continue;
        }
        let mut order = Vec::from_iter(0..eigenvalues.len() as u32);
        order.sort_by(|&a, &b| eigenvalues[b as usize].total_cmp(&eigenvalues[a as usize]));
        let order = Tensor::new(order, basis.device())?;
        let damped = ((images / mean)? + (basis.detach() * DAMPING)?)?;
        basis.set(&orthonormal_rows(&damped.index_select(&order, 0)?)?)?;
        let sorted = second_moment.detach().flatten_from(1)?.index_select(&order, *axis)?;
        second_moment.set(&sorted.reshape(second_moment.shape())?)?;
    }
    Ok(())
}

/// Updates the second moment from the rotated gradient, and divides the rotated first moment by its root.
struct Normalize {
    share: f64,
    eps: f64,
}

impl UpdateRule<2, 1> for Normalize {
    #[inline(always)]
    fn apply<T: Elements>(&self, [direction, second]: &mut [T; 2], [gradient]: [T; 1]) -> [T; 0] {
        *second = second.towards(gradient * gradient, self.share);
        *direction = *direction / (second.sqrt() + self.eps);
        []
    }
}
