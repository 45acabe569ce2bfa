//! LoRA (Hu et al. 2021): a model stays frozen, and each chosen [`Linear`](crate::Linear) learns a change of low rank.
//!
//! It works on any [`Module`] whose `forward` calls those layers' own. Adapters are saved and loaded in the layout of
//! Hugging Face's `peft`, and pass both ways if the model's parameters have the names that `transformers` gives them.
//!
//! ```
//! use ebbtide_device::{DType, Device};
//! use ebbtide_nn::{Init, Linear, Module, lora::{self, LoraOptions}};
//!
//! #[derive(Module)]
//! struct Net {
//!     hidden: Linear,
//!     head: Linear,
//! }
//!
//! let init = &mut Init::new(&Device::dry(), 0).dtype(DType::BF16);
//! let net = Net { hidden: Linear::new(64, 64, init), head: Linear::new(64, 10, init) };
//! lora::add(&net, &LoraOptions::new(8).targets(["hidden"]), init)?;
//! let trained: Vec<_> = net.without_frozen().parameters().into_iter().map(|(name, _)| name).collect();
//! assert_eq!(trained, ["hidden.lora_A.weight", "hidden.lora_B.weight"]);
//! # Ok::<(), ebbtide_device::Error>(())
//! ```

mod file;

use ebbtide_autograd::{Param, Tensor, off_the_tape};
use ebbtide_device::{DType, Error, Result};
pub use file::{load, save};

use crate::{
    Init, Module,
    adapter::{Adapter, AdapterSite},
    module::Members,
};

/// Far past any in use. It bounds what an adapter's file can make us allocate.
const MAX_RANK: usize = 4096;

/// Which layers [`add`] adapts, and how.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraOptions {
    rank: usize,
    alpha: f32,
    targets: Option<Vec<String>>,
}

impl LoraOptions {
    /// Adapters of this rank, up to 4,096, on every `Linear`, with an `alpha` of twice the rank.
    #[track_caller]
    pub fn new(rank: usize) -> Self {
        assert!((1..=MAX_RANK).contains(&rank), "LoRA needs a rank from 1 to {MAX_RANK}, got {rank}");
        Self { rank, alpha: 2.0 * rank as f32, targets: None }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    #[track_caller]
    pub fn alpha(self, alpha: f32) -> Self {
        assert!(alpha > 0.0 && alpha.is_finite(), "LoRA needs a finite alpha above 0, got {alpha}");
        Self { alpha, ..self }
    }

    /// Only the layers with one of these names, whole or after a dot, such as `q_proj`.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(names.into_iter().map(Into::into).collect()), ..self }
    }
}

/// Freezes `model` and gives it trainable `f32` adapters, which change no output at first. They are among its
/// parameters, as `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, so load its own weights before.
///
/// It is an error if a target names no `Linear`, or if the model has adapters already. After an error it is as it was.
pub fn add(model: &dyn Module, options: &LoraOptions, init: &mut Init) -> Result<()> {
    let mut sites = Members::of(model).sites;
    if let Some(site) = sites.iter().find(|site| site.slot.lock().is_some()) {
        return Err(Error::invalid(format!("`{}` has an adapter already: `lora::merge` the model first", site.name)));
    }
    if let Some(targets) = &options.targets {
        let names = |target: &str, site: &AdapterSite| {
            site.name.strip_suffix(target).is_some_and(|outer| outer.is_empty() || outer.ends_with('.'))
        };
        if let Some(target) = targets.iter().find(|target| !sites.iter().any(|site| names(target, site))) {
            return Err(Error::invalid(format!("the model has no Linear named `{target}` to adapt")));
        }
        sites.retain(|site| targets.iter().any(|target| names(target, site)));
    }
    if sites.is_empty() {
        return Err(Error::invalid("there is no Linear to adapt"));
    }
    let adapters = sites.iter().map(|site| new_adapter(site, options, init)).collect::<Result<_>>()?;
    install(model, &sites, adapters);
    Ok(())
}

/// Adds each adapter into its layer's weight and removes it, so that the model runs and saves as a plain one. The sum
/// is rounded to the weight's dtype, and 16 bits lose some of a small change. The weights stay frozen.
///
/// After an error some layers may be merged, and the others keep their adapters.
pub fn merge(model: &dyn Module) -> Result<()> {
    let (parameters, adapted) = (model.parameters(), adapted(model));
    for (site, _) in &adapted {
        if parameters.iter().filter(|(_, param)| param.id() == site.weight.id()).count() > 1 {
            return Err(Error::invalid(format!("`{}` has a tied weight, so its adapter cannot be merged", site.name)));
        }
    }
    for (site, adapter) in adapted {
        let dtype = site.weight.tensor().dtype();
        site.weight.set(off_the_tape(|| {
            let [weight, up, down] = [&site.weight, &adapter.up, &adapter.down].map(|it| it.tensor().cast(DType::F32));
            ((up * adapter.scale()).matmul(down) + weight).cast(dtype)
        }))?;
        *site.slot.lock() = None;
    }
    Ok(())
}

fn adapted(model: &dyn Module) -> Vec<(AdapterSite, Adapter)> {
    let with_adapter = |site: AdapterSite| {
        let adapter = site.slot.lock().clone()?;
        Some((site, adapter))
    };
    Members::of(model).sites.into_iter().filter_map(with_adapter).collect()
}

/// Drawn as in peft.
fn new_adapter(site: &AdapterSite, &LoraOptions { rank, alpha, .. }: &LoraOptions, init: &mut Init) -> Result<Adapter> {
    let weight = site.weight.tensor();
    let [outputs, inputs] = weight.dims();
    let bound = (inputs as f32).sqrt().recip();
    let down = Tensor::uniform([rank, inputs], -bound, bound, init.generator(), weight.device());
    let up = Tensor::zeros([outputs, rank], DType::F32, weight.device());
    down.check().and(up.check())?;
    Ok(Adapter { down: Param::new(down), up: Param::new(up), alpha })
}

/// Leaves `model` with these adapters alone, and nothing else to train.
fn install(model: &dyn Module, sites: &[AdapterSite], adapters: Vec<Adapter>) {
    Members::of(model).sites.iter().for_each(|site| *site.slot.lock() = None);
    model.freeze();
    sites.iter().zip(adapters).for_each(|(site, adapter)| *site.slot.lock() = Some(adapter));
}
