//! The LSTM and GRU layers.

use candle_core::{Result, Var};
use consort_ops::{GruWeights, Initializer, LstmWeights, Traced, gru, lstm};
use serde::{Deserialize, Serialize};

/// The kind of a recurrent layer, by the name of PyTorch's class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are PyTorch's")]
pub enum RecurrentKind {
    Lstm,
    Gru,
}

/// One layer of an LSTM or a GRU, in one or two directions.
pub struct Recurrent {
    kind: RecurrentKind,
    directions: Vec<[Var; 4]>,
}

impl Recurrent {
    /// Creates layer number `layer` of PyTorch's module; the number is part of the parameter names.
    pub fn new(
        mut init: Initializer,
        kind: RecurrentKind,
        layer: usize,
        [inputs, hidden]: [usize; 2],
        is_bidirectional: bool,
    ) -> Result<Self> {
        let gates = hidden * if kind == RecurrentKind::Gru { 3 } else { 4 };
        let bound = (hidden as f32).sqrt().recip();
        let direction = |suffix: &&str| -> Result<_> {
            let mut draw = |name, dims: &[usize]| {
                init.uniform(&format!("{name}_l{layer}{suffix}"), dims, bound)
            };
            Ok([
                draw("weight_ih", &[gates, inputs])?,
                draw("weight_hh", &[gates, hidden])?,
                draw("bias_ih", &[gates])?,
                draw("bias_hh", &[gates])?,
            ])
        };
        let suffixes = &["", "_reverse"][..1 + usize::from(is_bidirectional)];
        Ok(Self { kind, directions: suffixes.iter().map(direction).collect::<Result<_>>()? })
    }

    /// Runs the layer along the second dimension of `[batch, steps, .., features]`.
    pub fn forward(&self, input: &Traced) -> Result<Traced> {
        let (mut lstms, mut grus) = (Vec::new(), Vec::new());
        for direction in &self.directions {
            let [of_input, of_state, first, second] =
                direction.each_ref().map(|var| input.tape().trace(var));
            match self.kind {
                RecurrentKind::Lstm => {
                    lstms.push(LstmWeights::new(of_input?, of_state?, first?.add(&second?)?))
                }
                RecurrentKind::Gru => {
                    grus.push(GruWeights::new([of_input?, of_state?], [first?, second?]))
                }
            }
        }
        if grus.is_empty() { lstm(input, &lstms) } else { gru(input, &grus) }
    }
}
