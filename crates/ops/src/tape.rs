//! The gradient tape (reverse-mode autograd): traced values, op records, and the backward pass over them.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    fmt,
    rc::Rc,
};

use candle_core::{DType, Device, Result, Tensor, TensorId, Var};

use crate::{arithmetic, kept::Remake, profile::Label, refuse};

/// The record of one forward pass. Cloning it gives another handle on the same record.
#[derive(Clone)]
pub struct Tape {
    recording: Option<Rc<RefCell<Recording>>>,
    mode: Mode,
}

/// The settings of one tape handle. Checkpointed blocks inherit them.
#[derive(Clone, Default)]
pub(crate) struct Mode {
    /// The variables that get gradients; `None` means all of them.
    chosen: Option<Rc<HashSet<TensorId>>>,
    example_keys: Option<Rc<[u64]>>,
    substitute: Option<Substitute>,
    is_recomputing: bool,
    is_repeat: bool,
}

/// Returns the value to use in place of a traced tensor, or `None` to keep it; see [`Tape::substituting`].
pub type Substitute = Rc<dyn Fn(&Tape, &Tensor) -> Result<Option<Traced>>>;

/// The two runs of a checkpointed block: `Probe` in the forward pass, and `Repeat` in the backward pass.
#[derive(PartialEq)]
pub(crate) enum Run {
    Probe,
    Repeat,
}

impl Mode {
    pub(crate) fn begin(&self, run: Run) -> Tape {
        let recording = match run {
            Run::Probe => Recording::Probing(Vec::new()),
            Run::Repeat => Recording::Open(Vec::new()),
        };
        let mode = Self { is_recomputing: false, is_repeat: run == Run::Repeat, ..self.clone() };
        Tape { recording: Some(Rc::new(RefCell::new(recording))), mode }
    }
}

enum Recording {
    Open(Vec<Record>),
    /// Layers are in training mode, but no op is recorded; only the variables that they use are collected.
    Probing(Vec<Tensor>),
    Spent,
}

struct Record {
    inputs: Vec<Option<Source>>,
    backward: Backward,
    label: Option<Label>,
}

type Backward = Box<dyn FnOnce(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>>>;

/// Where the gradient of a traced value goes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Record(usize),
    Variable(TensorId),
}

impl Tape {
    /// A tape for training: ops record their backward pass, and layers act in training mode.
    pub fn recording() -> Self {
        let recording = Rc::new(RefCell::new(Recording::Open(Vec::new())));
        Self { recording: Some(recording), mode: Mode::default() }
    }

    /// Like [`Tape::recording`], but only `variables` get gradients. The rest are constants, which saves work.
    pub fn recording_for<'a>(variables: impl IntoIterator<Item = &'a Var>) -> Self {
        let chosen = variables.into_iter().map(|variable| variable.id()).collect();
        Self::recording().with(|mode| mode.chosen = Some(Rc::new(chosen)))
    }

    /// A tape for inference: it keeps nothing, and layers act in evaluation mode.
    pub fn inference() -> Self {
        Self { recording: None, mode: Mode::default() }
    }

    /// A handle with a 64-bit random key for each example of the batch. [`dropout`](crate::dropout) is
    /// seeded by these keys, so an example's masks do not depend on the other examples in its batch.
    pub fn with_examples(&self, keys: &[u64]) -> Self {
        self.with(|mode| mode.example_keys = Some(keys.into()))
    }

    /// A handle with activation checkpointing on or off; see [`checkpoint`](crate::checkpoint).
    pub fn recomputing(&self, is_recomputing: bool) -> Self {
        self.with(|mode| mode.is_recomputing = is_recomputing)
    }

    /// A handle on which [`Tape::trace`] returns `substitute(tape, tensor)` unless that is `None`; `tape` is a
    /// handle with substitution off. This reparametrises a weight without changing the model's code.
    pub fn substituting(&self, substitute: Substitute) -> Self {
        self.with(|mode| mode.substitute = Some(substitute))
    }

    fn with(&self, change: impl FnOnce(&mut Mode)) -> Self {
        let mut handle = self.clone();
        change(&mut handle.mode);
        handle
    }

    /// Whether this tape came from [`Tape::recording`].
    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    /// Whether a checkpointed block is being recomputed. Buffers such as running statistics must not be updated again.
    pub fn is_repeat(&self) -> bool {
        self.mode.is_repeat
    }

    /// The per-example random keys set by [`Tape::with_examples`].
    pub fn example_keys(&self) -> Option<&[u64]> {
        self.mode.example_keys.as_deref()
    }

    pub(crate) fn is_recomputing(&self) -> bool {
        self.is_recording() && self.mode.is_recomputing
    }

    pub(crate) fn mode(&self) -> &Mode {
        &self.mode
    }

    /// Brings a tensor onto the tape, so that gradients can reach the variables that it depends on.
    ///
    /// Data becomes a constant and a [`Var`] gets a gradient. A tensor that ordinary Candle code
    /// computed from variables, such as a candle-nn model's loss, passes gradients on to them.
    pub fn trace(&self, tensor: &Tensor) -> Result<Traced> {
        if let Some(substitute) = &self.mode.substitute
            && let Some(value) = substitute(&self.with(|mode| mode.substitute = None), tensor)?
        {
            return value.on(self);
        }
        if self.is_recording() && tensor.track_op() && !tensor.is_variable() {
            return self.candle([], |[]| Ok(tensor.clone()));
        }
        Ok(self.leaf(tensor))
    }

    /// Wraps a variable or a constant as a leaf. Unlike `trace`, it ignores `substitute` and Candle's own graph.
    pub(crate) fn leaf(&self, tensor: &Tensor) -> Traced {
        let is_chosen = self.mode.chosen.as_ref().is_none_or(|ids| ids.contains(&tensor.id()));
        let recording = self.recording.as_ref().filter(|_| tensor.is_variable() && is_chosen);
        match recording.map(|recording| recording.borrow_mut()).as_deref_mut() {
            None => {}
            Some(Recording::Probing(used)) => used.push(tensor.clone()),
            Some(_) => return self.source(tensor.clone()),
        }
        self.constant(tensor.detach())
    }

    pub(crate) fn constant(&self, value: Tensor) -> Traced {
        Traced { value, tape: self.clone(), source: None, remake: None }
    }

    /// A leaf whose gradient is returned under the id of `tensor`.
    pub(crate) fn source(&self, tensor: Tensor) -> Traced {
        Traced { source: Some(Source::Variable(tensor.id())), ..self.constant(tensor.detach()) }
    }

    /// The variables that a [`Run::Probe`] used, in order.
    pub(crate) fn used_variables(&self) -> Vec<Tensor> {
        match self.recording.as_deref().map(RefCell::borrow).as_deref() {
            Some(Recording::Probing(used)) => used.clone(),
            _ => Vec::new(),
        }
    }

    /// Records a custom op with output `value`, like a `torch.autograd.Function`.
    ///
    /// `backward` gets the output's gradient and, for each input, whether its gradient is wanted. It returns
    /// each input's gradient, in that input's shape. Whatever it captures stays in memory until it runs.
    ///
    /// ```
    /// # use candle_core::{Device, Var};
    /// let (weight, tape) = (Var::new(1.4f32, &Device::Cpu)?, consort_ops::Tape::recording());
    /// let input = tape.trace(&weight)?;
    /// // Rounding, with a straight-through gradient.
    /// let rounded = tape.record(&[&input], input.detach().round()?, |gradient, _| Ok(vec![Some(gradient.clone())]))?;
    /// assert_eq!(rounded.backward()?.take(&weight).unwrap().to_scalar::<f32>()?, 1.0);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn record(
        &self,
        inputs: &[&Traced],
        value: Tensor,
        backward: impl FnOnce(&Tensor, &[bool]) -> Result<Vec<Option<Tensor>>> + 'static,
    ) -> Result<Traced> {
        if inputs.iter().any(|input| !self.is(&input.tape)) {
            refuse!("an op was given values of two tapes; trace all its inputs on one");
        }
        let mut source = None;
        if let Some(recording) = &self.recording
            && inputs.iter().any(|input| input.needs_gradient())
        {
            let Recording::Open(records) = &mut *recording.borrow_mut() else {
                refuse!("{SPENT}");
            };
            source = Some(Source::Record(records.len()));
            let inputs = inputs.iter().map(|input| input.source).collect();
            records.push(Record { inputs, backward: Box::new(backward), label: Label::current() });
        }
        Ok(Traced { source, ..self.constant(value) })
    }

    fn is(&self, other: &Self) -> bool {
        self.recording.as_ref().map(Rc::as_ptr) == other.recording.as_ref().map(Rc::as_ptr)
    }
}

const SPENT: &str = "this tape has run its backward pass; start a new one with Tape::recording()";

impl fmt::Debug for Tape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tape").field("is_recording", &self.is_recording()).finish()
    }
}

/// A tensor on a [`Tape`]. Gradients flow through every op on it except [`Traced::detach`].
#[derive(Clone)]
pub struct Traced {
    pub(crate) value: Tensor,
    tape: Tape,
    source: Option<Source>,
    pub(crate) remake: Option<Remake>,
}

impl Traced {
    /// The tape that this value is on.
    pub fn tape(&self) -> &Tape {
        &self.tape
    }

    /// The same value on another handle of its tape.
    pub fn on(&self, tape: &Tape) -> Result<Self> {
        if !tape.is(&self.tape) {
            refuse!("a value cannot move to another tape");
        }
        Ok(Self { tape: tape.clone(), ..self.clone() })
    }

    /// The size of each dimension.
    pub fn dims(&self) -> &[usize] {
        self.value.dims()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.value.dtype()
    }

    /// The device that holds the value.
    pub fn device(&self) -> &Device {
        self.value.device()
    }

    /// The underlying tensor. No gradient flows back through anything that is computed from it.
    pub fn detach(&self) -> Tensor {
        self.value.clone()
    }

    /// Whether this value depends on a variable on a recording tape, like PyTorch's `requires_grad`.
    pub fn needs_gradient(&self) -> bool {
        self.source.is_some()
    }

    /// The gradients of this scalar with respect to every variable that it depends on.
    ///
    /// This consumes the tape: each record is freed as soon as it has run.
    pub fn backward(self) -> Result<Gradients> {
        if self.value.elem_count() != 1 {
            refuse!("backward needs a single number, not shape {:?}; sum it first", self.dims());
        }
        self.backward_from(&self.value.ones_like()?)
    }

    /// Like [`Traced::backward`], for a value of any shape, given the gradient with respect to that value.
    pub fn backward_from(&self, gradient: &Tensor) -> Result<Gradients> {
        let mut gradients = Gradients::default();
        self.backward_each(gradient, |variable, gradient| gradients.add(variable, gradient))?;
        Ok(gradients)
    }

    /// The variables on this value's tape, in the order in which their gradients will be complete.
    pub fn gradient_order(&self) -> Vec<TensorId> {
        match self.tape.recording.as_deref().map(RefCell::borrow).as_deref() {
            Some(Recording::Open(records)) => {
                first_uses(records).rev().map(|pair| pair.1).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Like [`Traced::backward_from`], but calls `take` with each variable's gradient as soon as it
    /// is complete, so that multi-GPU training can send it during the rest of the backward pass.
    pub fn backward_each(
        &self,
        gradient: &Tensor,
        mut take: impl FnMut(TensorId, Tensor) -> Result<()>,
    ) -> Result<()> {
        if gradient.dims() != self.dims() {
            refuse!(
                "the gradient has shape {:?}, but its value has shape {:?}",
                gradient.dims(),
                self.dims()
            );
        }
        let (Some(recording), Some(source)) = (&self.tape.recording, self.source) else {
            refuse!("this value has no gradient: it depends on no variable of a recording tape");
        };
        let Recording::Open(records) = recording.replace(Recording::Spent) else {
            refuse!("{SPENT}");
        };

        if let Source::Variable(variable) = source {
            return take(variable, gradient.detach());
        }

        let mut unfinished: Vec<_> = first_uses(&records).collect();
        let mut pending = HashMap::from([(source, gradient.detach())]);
        for (index, record) in records.into_iter().enumerate().rev() {
            if let Some(gradient) = pending.remove(&Source::Record(index)) {
                record.run(gradient, &mut pending)?;
            }
            while let Some((_, variable)) = unfinished.pop_if(|(first_use, _)| *first_use == index)
            {
                if let Some(gradient) = pending.remove(&Source::Variable(variable)) {
                    take(variable, gradient)?;
                }
            }
        }
        Ok(())
    }
}

impl Record {
    /// Runs this op's backward pass, and accumulates its inputs' gradients into `pending`.
    fn run(self, gradient: Tensor, pending: &mut HashMap<Source, Tensor>) -> Result<()> {
        let wanted: Vec<bool> = self.inputs.iter().map(Option::is_some).collect();
        let timer = self.label.as_ref().map(Label::time_backward);
        let input_gradients = (self.backward)(&gradient, &wanted)?;
        drop((gradient, timer));
        for pair in self.inputs.into_iter().zip(input_gradients) {
            let (Some(input), Some(gradient)) = pair else { continue };
            let total = match pending.remove(&input) {
                Some(earlier) => arithmetic::add(&earlier, &gradient)?,
                None => gradient,
            };
            pending.insert(input, total);
        }
        Ok(())
    }
}

/// `(index of the first record that uses the variable, variable)` pairs, in record order.
fn first_uses(records: &[Record]) -> std::vec::IntoIter<(usize, TensorId)> {
    let (mut seen, mut uses) = (HashSet::new(), Vec::new());
    for (index, record) in records.iter().enumerate() {
        for input in record.inputs.iter().flatten() {
            if let Source::Variable(variable) = *input
                && seen.insert(variable)
            {
                uses.push((index, variable));
            }
        }
    }
    uses.into_iter()
}

impl fmt::Debug for Traced {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Traced").field(&self.value).finish()
    }
}

/// The gradients from one backward pass. Each backward pass returns a new set, so there is no `zero_grad`.
#[derive(Debug, Default)]
pub struct Gradients {
    by_variable: HashMap<TensorId, Tensor>,
}

impl Gradients {
    /// Removes and returns a variable's gradient; `None` if the backward pass never reached that variable.
    pub fn take(&mut self, variable: &Var) -> Option<Tensor> {
        self.remove(variable.id())
    }

    pub(crate) fn remove(&mut self, variable: TensorId) -> Option<Tensor> {
        self.by_variable.remove(&variable)
    }

    /// Adds to a variable's gradient, as in gradient accumulation.
    pub fn add(&mut self, variable: TensorId, gradient: Tensor) -> Result<()> {
        let total = match self.by_variable.get(&variable) {
            Some(earlier) => arithmetic::add(earlier, &gradient)?,
            None => gradient,
        };
        self.by_variable.insert(variable, total);
        Ok(())
    }
}
