//! Transforms in a row, each applied with some probability.

use std::any::Any;
use std::fmt::{self, Debug};
use std::sync::Arc;

use ndarray::Array2;

use crate::random::{Probability, derive};
use crate::{Error, Result, Transform};

/// Applies transforms in order, each with its own probability.
///
/// A stage's seed is a hash of the pipeline's seed, the stage's name, and the number of earlier
/// stages of that name. Adding or removing a stage leaves the draws of other names as they were.
#[derive(Clone, Default)]
pub struct Pipeline {
    stages: Vec<Stage>,
}

#[derive(Clone)]
struct Stage {
    name: &'static str,
    occurrence: usize,
    probability: Probability,
    transform: Arc<dyn AnyTransform>,
}

/// What a [`Pipeline`] draws. `Debug` lists the stages that apply, with their parameters.
#[derive(Clone)]
pub struct PipelineDraw {
    /// Every stage's name, with `None` if it is skipped.
    stages: Vec<(&'static str, Option<Arc<dyn AnyDraw>>)>,
}

impl Pipeline {
    const NAME: &str = "pipeline";

    /// A pipeline that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `transform`, to be applied with a `probability` from 0 to 1.
    pub fn then(mut self, probability: f64, transform: impl Transform + 'static) -> Result<Self> {
        let name = transform.name();
        self.stages.push(Stage {
            name,
            occurrence: self.stages.iter().filter(|stage| stage.name == name).count(),
            probability: Probability::new(name, probability)?,
            transform: Arc::new(transform),
        });
        Ok(self)
    }
}

impl Transform for Pipeline {
    type Draw = PipelineDraw;

    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn draw(&self, seed: u64) -> PipelineDraw {
        let draw_stage = |stage: &Stage| {
            let seed = derive(seed, stage.name, stage.occurrence);
            let applies = stage.probability.occurs(derive(seed, "applies", 0));
            (stage.name, applies.then(|| stage.transform.draw_any(seed)))
        };
        PipelineDraw { stages: self.stages.iter().map(draw_stage).collect() }
    }

    fn apply(&self, draw: &PipelineDraw, audio: &mut Array2<f32>) -> Result<()> {
        let drawn_names = draw.stages.iter().map(|(name, _)| *name);
        if !drawn_names.eq(self.stages.iter().map(|stage| stage.name)) {
            return Err(foreign_draw());
        }
        for (stage, (_, draw)) in self.stages.iter().zip(&draw.stages) {
            if let Some(draw) = draw {
                stage.transform.apply_any(draw.as_ref(), audio)?;
            }
        }
        Ok(())
    }
}

fn foreign_draw() -> Error {
    let problem = "the draw comes from a pipeline with other stages; draw from this one".into();
    Error::Input { transform: Pipeline::NAME, problem }
}

impl Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = self.stages.iter().map(|stage| (stage.name, stage.probability));
        f.debug_map().entries(stages).finish()
    }
}

impl Debug for PipelineDraw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let applied = self.stages.iter().filter_map(|(name, draw)| Some((name, draw.as_ref()?)));
        f.debug_map().entries(applied).finish()
    }
}

trait AnyDraw: Any + Debug + Send + Sync {}

impl<T: Any + Debug + Send + Sync> AnyDraw for T {}

/// [`Transform`] with the type of its draw erased, so that one list can hold all kinds.
trait AnyTransform: Send + Sync {
    fn draw_any(&self, seed: u64) -> Arc<dyn AnyDraw>;
    fn apply_any(&self, draw: &dyn Any, audio: &mut Array2<f32>) -> Result<()>;
}

impl<T: Transform> AnyTransform for T {
    fn draw_any(&self, seed: u64) -> Arc<dyn AnyDraw> {
        Arc::new(self.draw(seed))
    }

    fn apply_any(&self, draw: &dyn Any, audio: &mut Array2<f32>) -> Result<()> {
        self.apply(draw.downcast_ref().ok_or_else(foreign_draw)?, audio)
    }
}
