//! The tape: traced values, the records that ops leave, and the backward pass over them.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    fmt,
    rc::Rc,
};

use candle_core::{DType, Device, Result, Tensor, TensorId, Var};

use crate::{arithmetic, refuse};

/// The record of one forward pass. Cloning it gives another handle on the same record.
#[derive(Clone)]
pub struct Tape {
    recording: Option<Rc<RefCell<Recording>>>,
    /// The variables that get gradients, if not all do.
    chosen: Option<Rc<HashSet<TensorId>>>,
}

enum Recording {
    Open(Vec<Record>),
    Spent,
}

struct Record {
    inputs: Vec<Option<Source>>,
    backward: Backward,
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
        Self { recording: Some(Rc::new(RefCell::new(Recording::Open(Vec::new())))), chosen: None }
    }

    /// As [`Tape::recording`], but other variables than these are constants, which saves work.
    pub fn recording_for<'a>(variables: impl IntoIterator<Item = &'a Var>) -> Self {
        let chosen = variables.into_iter().map(|variable| variable.id()).collect();
        Self { chosen: Some(Rc::new(chosen)), ..Self::recording() }
    }

    /// A tape for inference: it keeps nothing, and layers act in evaluation mode.
    pub fn inference() -> Self {
        Self { recording: None, chosen: None }
    }

    /// Whether this tape came from [`Tape::recording`].
    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    /// Brings a tensor onto the tape, keeping whatever gradient it has.
    ///
    /// Data becomes a constant and a [`Var`] gets a gradient. A tensor that ordinary Candle code
    /// computed from variables, such as a candle-nn model's loss, passes gradients on to them.
    pub fn trace(&self, tensor: &Tensor) -> Result<Traced> {
        if self.is_recording() && tensor.track_op() && !tensor.is_variable() {
            return self.candle([], |[]| Ok(tensor.clone()));
        }
        let is_chosen = self.chosen.as_ref().is_none_or(|chosen| chosen.contains(&tensor.id()));
        let is_tracked = self.is_recording() && tensor.is_variable() && is_chosen;
        let source = is_tracked.then(|| Source::Variable(tensor.id()));
        Ok(Traced { value: tensor.detach(), tape: self.clone(), source })
    }

    /// Records an op whose result is `value`.
    ///
    /// `backward` gets the result's gradient and, for each input, whether its gradient is wanted.
    /// It holds only what it needs, since that memory stays taken until it has run.
    pub(crate) fn record(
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
            records.push(Record { inputs, backward: Box::new(backward) });
        }
        Ok(Traced { value, tape: self.clone(), source })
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

/// A tensor on a [`Tape`]. Only [`Traced::detach`] gives up its gradient.
#[derive(Clone)]
pub struct Traced {
    pub(crate) value: Tensor,
    tape: Tape,
    source: Option<Source>,
}

impl Traced {
    /// The tape that this value is on.
    pub fn tape(&self) -> &Tape {
        &self.tape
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

    /// The value alone. No gradient flows back through anything that is computed from it.
    pub fn detach(&self) -> Tensor {
        self.value.clone()
    }

    /// Whether a variable on a recording tape led to this value.
    pub fn needs_gradient(&self) -> bool {
        self.source.is_some()
    }

    /// The gradients of this single number with respect to each variable that it came from.
    ///
    /// This spends the tape: each record is dropped as soon as it has run.
    pub fn backward(self) -> Result<Gradients> {
        if self.value.elem_count() != 1 {
            refuse!("backward needs a single number, not shape {:?}; sum it first", self.dims());
        }
        self.backward_from(&self.value.ones_like()?)
    }

    /// As [`Traced::backward`], for a value of any shape whose own gradient is known.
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

    /// As [`Traced::backward_from`], but hands over each variable's gradient once it is complete,
    /// so that it can travel to other devices while the pass goes on.
    pub fn backward_each(
        &self,
        gradient: &Tensor,
        mut take: impl FnMut(TensorId, Tensor) -> Result<()>,
    ) -> Result<()> {
        if gradient.dims() != self.dims() {
            refuse!(
                "a gradient of shape {:?} cannot be that of {:?}",
                gradient.dims(),
                self.dims()
            );
        }
        let (Some(recording), Some(source)) = (&self.tape.recording, self.source) else {
            refuse!("this value has no gradient: no variable on a recording tape led to it");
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
    /// Adds its part to the gradient of each of its inputs.
    fn run(self, gradient: Tensor, pending: &mut HashMap<Source, Tensor>) -> Result<()> {
        let wanted: Vec<bool> = self.inputs.iter().map(Option::is_some).collect();
        let input_gradients = (self.backward)(&gradient, &wanted)?;
        drop(gradient);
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

/// Each variable, after the index of the first record that took it, in the order of the records.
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

/// What one backward pass found. A new pass starts from nothing, so there is nothing to zero.
#[derive(Debug, Default)]
pub struct Gradients {
    by_variable: HashMap<TensorId, Tensor>,
}

impl Gradients {
    /// Removes a variable's gradient; `None` if the pass never reached that variable.
    pub fn take(&mut self, variable: &Var) -> Option<Tensor> {
        self.by_variable.remove(&variable.id())
    }

    /// Adds to a variable's gradient, as from another pass.
    pub fn add(&mut self, variable: TensorId, gradient: Tensor) -> Result<()> {
        let total = match self.by_variable.get(&variable) {
            Some(earlier) => arithmetic::add(earlier, &gradient)?,
            None => gradient,
        };
        self.by_variable.insert(variable, total);
        Ok(())
    }
}
