//! Seeded weight initialisation. Candle's own CPU random generator cannot be seeded.

use candle_core::{Device, Result, Tensor, Var};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Dropout, Parameters};

/// Creates a model's variables under dotted names, and adds them to its [`Parameters`].
///
/// A variable's initial value depends only on the seed and its name, so adding a layer changes no other layer.
#[derive(Debug)]
pub struct Initializer<'a> {
    parameters: &'a mut Parameters,
    seed: u64,
    device: &'a Device,
    prefix: String,
}

impl<'a> Initializer<'a> {
    /// An initializer for the root of a model, with no name prefix.
    pub fn new(parameters: &'a mut Parameters, seed: u64, device: &'a Device) -> Self {
        Self { parameters, seed, device, prefix: String::new() }
    }

    /// An initializer whose names start with `name` and a dot.
    pub fn scope(&mut self, name: impl std::fmt::Display) -> Initializer<'_> {
        let prefix = format!("{}{name}.", self.prefix);
        Initializer { parameters: self.parameters, seed: self.seed, device: self.device, prefix }
    }

    /// The device that the variables are made on.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// A weight with PyTorch's default initialisation for linear layers and (transposed) convolutions:
    /// uniform within `±1 / sqrt(fan_in)`, where `fan_in` is the product of all dimensions but the first.
    pub fn layer_weight(&mut self, name: &str, dims: &[usize]) -> Result<Var> {
        let fan_in: usize = dims.iter().skip(1).product();
        self.uniform(name, dims, (fan_in as f32).sqrt().recip())
    }

    /// A bias of `len` values with PyTorch's default initialisation, for a weight of shape `weight_dims`.
    pub fn layer_bias(&mut self, name: &str, len: usize, weight_dims: &[usize]) -> Result<Var> {
        let fan_in: usize = weight_dims.iter().skip(1).product();
        self.uniform(name, &[len], (fan_in as f32).sqrt().recip())
    }

    /// A [`Dropout`] layer seeded by its full name, so that its masks are independent of other layers'.
    pub fn dropout(&self, name: &str, rate: f64) -> Dropout {
        Dropout::new(rate, &self.full_name(name))
    }

    /// A trainable variable drawn uniformly between `-bound` and `bound`.
    pub fn uniform(&mut self, name: &str, dims: &[usize], bound: f32) -> Result<Var> {
        self.drawn(name, dims, |unit| (2.0 * unit - 1.0) * bound)
    }

    /// A trainable variable whose values are `transform` of numbers drawn uniformly between 0 and 1.
    pub fn drawn(
        &mut self,
        name: &str,
        dims: &[usize],
        transform: impl Fn(f32) -> f32,
    ) -> Result<Var> {
        let mut random = self.random(name);
        self.trainable(name, dims, || transform(random.f32()))
    }

    /// A trainable variable drawn from a normal distribution with mean 0 and standard deviation `deviation`.
    pub fn normal(&mut self, name: &str, dims: &[usize], deviation: f32) -> Result<Var> {
        let mut random = self.random(name);
        // The Box-Muller transform.
        self.trainable(name, dims, || {
            let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
            (radius * (std::f64::consts::TAU * random.f64()).cos()) as f32 * deviation
        })
    }

    /// A trainable variable filled with `value`.
    pub fn constant(&mut self, name: &str, dims: &[usize], value: f32) -> Result<Var> {
        self.trainable(name, dims, || value)
    }

    /// A variable that is saved with the weights but never optimised.
    pub fn buffer(&mut self, name: &str, value: &Tensor) -> Result<Var> {
        let var = Var::from_tensor(&value.to_device(self.device)?)?;
        self.parameters.add_buffer(&self.full_name(name), &var)?;
        Ok(var)
    }

    /// See [`Parameters::add_redundant`].
    pub fn redundant(&mut self, name: &str, value: &Tensor) {
        self.parameters.add_redundant(&self.full_name(name), value);
    }

    fn trainable(&mut self, name: &str, dims: &[usize], next: impl FnMut() -> f32) -> Result<Var> {
        let values = std::iter::repeat_with(next).take(dims.iter().product()).collect();
        let var = Var::from_vec(values, dims, self.device)?;
        self.parameters.add_trainable(&self.full_name(name), &var)?;
        Ok(var)
    }

    fn random(&self, name: &str) -> fastrand::Rng {
        fastrand::Rng::with_seed(xxh3_64_with_seed(self.full_name(name).as_bytes(), self.seed))
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}
