//! The average of a run's weights, which is what it scores and saves as its model.

use ebbtide::{
    Result,
    nn::{Ema, Selection, Visitor},
    prelude::*,
    vision::MaskRcnn,
};

/// Before its tensors' names, in a saved state.
const NAME: &str = "average";
/// While the run is young, the average spans about one part in this many of its steps, so the first weights fade.
const WARM_UP: f64 = 10.0;

/// It holds only the weights that train, and takes their place to be used, so the device never holds a second model.
pub struct Average {
    ema: Ema<Selection>,
    followed: Selection,
    decay: f64,
}

impl Average {
    /// It starts at the model's weights.
    pub fn new(model: &MaskRcnn, decay: f32) -> Result<Self> {
        let trained = || model.parameters().into_iter().filter(|(_, param)| param.is_trainable());
        let copies = trained().map(|(name, param)| (name, Param::new(param.tensor().detach()))).collect();
        let (followed, decay) = (Selection::from_iter(trained()), decay.into());
        Ok(Self { ema: Ema::new(copies, &followed, decay)?, followed, decay })
    }

    /// After the update of this step, counted from 0.
    pub fn update(&mut self, step: usize) -> Result<()> {
        self.ema.set_decay(self.decay.min(step as f64 / (step as f64 + WARM_UP)));
        self.ema.update(&self.followed)
    }

    /// Changes places with the model's weights. Nothing is copied.
    pub fn swap(&self) -> Result<()> {
        let mut pairs = self.ema.parameters().into_iter().zip(self.followed.parameters());
        pairs.try_for_each(|((_, average), (_, weight))| {
            let values = [&weight, &average].map(|param| param.tensor().detach());
            [average, weight].iter().zip(values).try_for_each(|(param, value)| param.set(value))
        })
    }

    /// Whether a saved state's tensor is an average's.
    pub fn owns(name: &str) -> bool {
        name.split('.').next() == Some(NAME)
    }
}

/// The weights in a saved state.
pub struct WithAverage<'a>(pub &'a MaskRcnn, pub Option<&'a Average>);

impl Module for WithAverage<'_> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
        self.1.inspect(|average| visitor.child(NAME, &average.ema));
    }

    fn set_training(&mut self, _: bool) {}
}
