//! peft's folder: the adapters' weights, and a config that says how they apply.

use std::{fs, io::Write, path::Path};

use ebbtide_device::{AtomicFile, Error, Result};
use serde_json::{Map, Value, json};

use super::{LoraOptions, MAX_RANK, adapted, install, new_adapter};
use crate::{
    Init, Module, Selection, Weights,
    adapter::{Adapter, AdapterSite},
    module::Members,
    weights::{read_json, stage_module},
};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model";

/// Settings that change no output of a trained adapter, or that say what its weights say too. peft has many variants
/// of LoRA, so any setting that we do not know must be off.
const IGNORED: [&str; 16] = [
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "target_modules",
    "task_type",
];

/// Writes `model`'s adapters alone into `folder`, which it makes if need be, as `adapter_model.safetensors` and
/// `adapter_config.json`. `base` is the Hub name or the folder of the model that they adapt, where peft looks for it.
///
/// Both files are whole before either replaces an earlier one.
pub fn save(model: &dyn Module, folder: impl AsRef<Path>, base: &str) -> Result<()> {
    let (folder, (sites, adapters)): (_, (Vec<_>, Vec<_>)) = (folder.as_ref(), adapted(model).into_iter().unzip());
    let first = adapters.first().ok_or_else(|| Error::invalid("the model has no adapters to save"))?;
    if adapters.iter().any(|other| (other.rank(), other.alpha) != (first.rank(), first.alpha)) {
        return Err(Error::invalid("the model's adapters differ in rank or alpha: save its parts one by one"));
    }
    let config = json!({
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": first.rank(),
        "lora_alpha": first.alpha,
        "target_modules": Vec::from_iter(sites.iter().map(|site| &site.name)),
    });
    let unwritable = |cause| Error::file(folder, cause);
    fs::create_dir_all(folder).map_err(unwritable)?;
    let weights = stage_module(&as_in_peft(&sites, &adapters), Vec::new(), &folder.join(WEIGHTS), &[])?;
    let mut file = AtomicFile::create(&folder.join(CONFIG)).map_err(unwritable)?;
    file.write_all(format!("{config:#}\n").as_bytes()).map_err(unwritable)?;
    weights.commit().and_then(|()| file.commit()).map_err(unwritable)
}

/// Freezes `model` and gives it the adapters that [`save`] or peft wrote into `folder`, in place of any that it had.
/// They can be trained further, without peft's `lora_dropout`. After an error the model is as it was.
///
/// A setting that ebbtide would compute otherwise than peft is an error, such as DoRA or a rank for each layer.
pub fn load(model: &dyn Module, folder: impl AsRef<Path>) -> Result<()> {
    let [config, path] = [CONFIG, WEIGHTS].map(|name| folder.as_ref().join(name));
    let options = read_json(&config).and_then(options_of).map_err(|cause| Error::file(&config, cause))?;
    let (weights, mut sites) = (Weights::open(&path)?, Members::of(model).sites);
    sites.retain(|site| Adapter::NAMES.iter().any(|part| weights.shape(&key(site, part)).is_some()));
    let Some(first) = sites.first() else {
        return Err(Error::file(path, "it holds no adapter for any Linear of this model"));
    };
    let init = &mut Init::new(first.weight.tensor().device(), 0);
    let adapters = sites.iter().map(|site| new_adapter(site, &options, init)).collect::<Result<Vec<_>>>()?;
    weights.load_into(&as_in_peft(&sites, &adapters))?;
    install(model, &sites, adapters);
    Ok(())
}

fn key(site: &AdapterSite, part: &str) -> String {
    Vec::from_iter([PREFIX, &site.name, part].into_iter().filter(|name| !name.is_empty())).join(".")
}

fn as_in_peft(sites: &[AdapterSite], adapters: &[Adapter]) -> Selection {
    let pairs = sites.iter().zip(adapters);
    pairs.flat_map(|(site, it)| it.parameters().map(move |(part, param)| (key(site, part), param.clone()))).collect()
}

fn options_of(mut config: Map<String, Value>) -> Result<LoraOptions, String> {
    let mut take = |key| config.remove(key).unwrap_or_default();
    let [kind, rank, alpha, stabilised, start] =
        ["peft_type", "r", "lora_alpha", "use_rslora", "init_lora_weights"].map(&mut take);
    if kind != "LORA" {
        return Err(format!("`peft_type` is {kind}, and ebbtide reads only \"LORA\""));
    }
    let count = rank.as_u64().filter(|&rank| (1..=MAX_RANK as u64).contains(&rank));
    let rank = count.ok_or_else(|| format!("`r` is {rank}, and no count from 1 to {MAX_RANK}"))?;
    // Rank-stabilised LoRA scales by `alpha / sqrt(rank)`.
    let gain = if is_on(&stabilised) { (rank as f64).sqrt() } else { 1.0 };
    let number = alpha.as_f64().map(|alpha| (alpha * gain) as f32).filter(|&alpha| alpha > 0.0 && alpha.is_finite());
    let alpha = number.ok_or_else(|| format!("`lora_alpha` is {alpha}, and no number above 0"))?;
    // The other ways, such as PiSSA, may also change the model's own weights.
    if start.as_str().is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start)) {
        return Err(format!("`init_lora_weights` is {start}, which ebbtide does not support"));
    }
    match config.iter().find(|(key, value)| is_on(value) && !IGNORED.contains(&key.as_str())) {
        Some((key, value)) => Err(format!("`{key}` is {value}, which ebbtide does not support")),
        None => Ok(LoraOptions::new(rank as usize).alpha(alpha)),
    }
}

fn is_on(setting: &Value) -> bool {
    ![Value::Null, json!(false), json!("none"), json!([]), json!({})].contains(setting)
}
