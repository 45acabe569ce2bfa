use std::{collections::HashSet, path::Path, sync::Arc};

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::{DType, Result};
use parking_lot::Mutex;

use crate::{
    Weights,
    adapter::{AdapterSite, AdapterSlot},
    dropout_rng::DropoutRng,
    save_weights,
};

/// A tree of named parameters. Derive it, and write `forward` as a plain method with any signature.
///
/// ```
/// use ebbtide_device::Device;
/// use ebbtide_nn::{Init, Linear, Module};
///
/// #[derive(Module)]
/// struct Net {
///     layers: Vec<Linear>,
///     #[module(skip)]
///     classes: usize,
/// }
///
/// let mut init = Init::new(&Device::dry(), 0);
/// let net = Net { layers: vec![Linear::new(4, 2, &mut init)], classes: 2 };
/// let names: Vec<_> = net.parameters().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias"]);
/// ```
///
/// A field that is no module must be skipped, so that no parameter is left out by accident:
///
/// ```compile_fail,E0277
/// #[derive(ebbtide_nn::Module)]
/// struct Net {
///     classes: usize,
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Module`",
    label = "not a `Module`",
    note = "put `#[module(skip)]` on a field without parameters, or `#[derive(Module)]` on its type"
)]
pub trait Module {
    /// Calls [`Visitor::child`] for each parameter and module directly within it.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Switches it and all within it to training or to evaluation. Layers start in training.
    fn set_training(&mut self, training: bool);

    /// Its weights and its state, in the order of the fields. A tied parameter appears under each of its names.
    fn parameters(&self) -> Vec<(String, Param)> {
        Members::of(self).parameters
    }

    /// Starts the parameter `name` from `value`, which has its shape. The parameter keeps its dtype, its device, its
    /// layout in memory and its ties.
    ///
    /// ```
    /// # use ebbtide_nn::*;
    /// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
    /// let head = Linear::new(8, 2, init)
    ///     .with_initial("weight", init.normal([2, 8], 0.02))
    ///     .with_initial("bias", init.constant([2], 0.0));
    /// ```
    #[must_use]
    #[track_caller]
    fn with_initial(self, name: &str, value: Tensor) -> Self
    where
        Self: Sized,
    {
        let parameters = self.parameters();
        let Some((_, param)) = parameters.iter().find(|(own, _)| own == name) else {
            let names = Vec::from_iter(parameters.iter().map(|(name, _)| name));
            panic!("with_initial: the module has no `{name}`, only {names:?}")
        };
        let shape = param.tensor().shape();
        assert!(value.shape() == shape, "with_initial: `{name}` has the shape {shape:?}, got {value:?}");
        param.initialize(value);
        self
    }

    /// Stops all its weights from getting gradients. Running statistics follow `set_training`, not this.
    fn freeze(&self) {
        self.parameters().iter().for_each(|(_, param)| param.set_trainable(false));
    }

    /// Lets all its weights get gradients.
    fn unfreeze(&self) {
        self.parameters().iter().for_each(|(_, param)| param.set_trainable(true));
    }

    /// Readies it to serve in `dtype`: freezes it, and keeps its weights of two or more axes in that dtype. In 16 bits
    /// they take half the memory, and no op has to cast them. Biases and norms stay as they are.
    ///
    /// The digits that are rounded away are lost. After an error, some weights may have been cast.
    #[track_caller]
    fn freeze_as(&self, dtype: DType) -> Result<()> {
        assert!(dtype.is_float(), "freeze_as needs a float dtype, got {dtype}");
        self.freeze();
        for (_, param) in self.parameters() {
            let value = param.tensor();
            if !param.is_state() && value.shape().len() >= 2 {
                let value = value.cast(dtype);
                value.check()?;
                param.update(|_| value);
            }
        }
        Ok(())
    }

    /// All of it but the weights that are frozen now, for a file that holds only what training changes. Load such a
    /// file through the same call, after the frozen weights.
    ///
    /// ```no_run
    /// # use ebbtide_nn::*;
    /// # fn run(model: Linear, mut optimizer: AdamW) -> ebbtide_device::Result<()> {
    /// optimizer.save(&model.without_frozen(), "state.safetensors", &[])?;
    /// optimizer.load(&model.without_frozen(), &Weights::open("state.safetensors")?)?;
    /// # Ok(()) }
    /// ```
    fn without_frozen(&self) -> Selection {
        let Members { mut parameters, rngs, averages, .. } = Members::of(self);
        parameters.retain(|(_, param)| param.is_trainable() || param.is_state() || averages.contains(&param.id()));
        Selection { parameters, rngs, averages }
    }

    /// Writes a safetensors file, as [`save_weights`] does.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        save_weights(self, path, &[])
    }

    /// Reads a file, an index of shards or a model's folder that holds exactly its parameters, as
    /// [`Weights::load_into`] does.
    fn load(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        Weights::open(path)?.load_into(self)
    }
}

/// Some of a model's parameters under their full names, as a module to save or load. They stay the model's own.
///
/// [`Module::without_frozen`] gives one, and so does collecting any of [`Module::parameters`].
#[derive(Debug)]
#[must_use]
pub struct Selection {
    parameters: Vec<(String, Param)>,
    rngs: Vec<Arc<Mutex<DropoutRng>>>,
    averages: HashSet<u64>,
}

impl FromIterator<(String, Param)> for Selection {
    fn from_iter<I: IntoIterator<Item = (String, Param)>>(parameters: I) -> Self {
        Self { parameters: parameters.into_iter().collect(), rngs: Vec::new(), averages: HashSet::new() }
    }
}

impl Module for Selection {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.parameters.iter().for_each(|(name, param)| visitor.child(name, param));
        self.rngs.iter().for_each(|rng| visitor.rng(rng));
        visitor.found.averages.extend(&self.averages);
    }

    fn set_training(&mut self, _: bool) {}
}

/// Collects the parameters of a [`Module`], and joins their names with dots.
pub struct Visitor<'a> {
    name: String,
    found: &'a mut Members,
}

/// What a module holds, in the order of the fields.
#[derive(Default)]
pub(crate) struct Members {
    pub parameters: Vec<(String, Param)>,
    /// Those of its dropouts.
    pub rngs: Vec<Arc<Mutex<DropoutRng>>>,
    /// Its linear layers.
    pub sites: Vec<AdapterSite>,
    /// The ids of the weights in an [`Ema`](crate::Ema), which are frozen and yet change.
    pub averages: HashSet<u64>,
}

impl Members {
    pub fn of<M: Module + ?Sized>(module: &M) -> Self {
        let mut found = Self::default();
        module.visit(&mut Visitor { name: String::new(), found: &mut found });
        found
    }
}

impl Visitor<'_> {
    /// Visits a parameter or a module under `name`. An empty name adds no prefix.
    pub fn child<M: Module + ?Sized>(&mut self, name: &str, child: &M) {
        let outer = self.name.len();
        if outer > 0 && !name.is_empty() {
            self.name.push('.');
        }
        self.name.push_str(name);
        child.visit(self);
        self.name.truncate(outer);
    }

    pub(crate) fn average<M: Module>(&mut self, average: &M) {
        let first = self.found.parameters.len();
        average.visit(self);
        self.found.averages.extend(self.found.parameters[first..].iter().map(|(_, param)| param.id()));
    }

    pub(crate) fn rng(&mut self, rng: &Arc<Mutex<DropoutRng>>) {
        self.found.rngs.push(rng.clone());
    }

    pub(crate) fn adapter_site(&mut self, weight: &Param, slot: &AdapterSlot) {
        self.found.sites.push(AdapterSite { name: self.name.clone(), weight: weight.clone(), slot: slot.clone() });
    }
}

impl Module for Param {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.found.parameters.push((visitor.name.clone(), self.clone()));
    }

    fn set_training(&mut self, _: bool) {}
}
