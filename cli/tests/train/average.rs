//! The average of the weights. `recipe.rs` has its values.

use ebbtide::{
    nn::{Ema, Selection, Weights},
    plan::{self, Recompute},
    prelude::*,
    vision::{
        Batch, Image, MaskRcnn, MaskRcnnOptions,
        data::{Mask, Target},
    },
};

use crate::{Project, SMALL};

#[test]
fn the_average_is_the_model_and_leaves_training_as_it_is() {
    let (project, flags) = (Project::new(), format!("{SMALL} --optimizer sgd --steps 3"));
    project.train("averaged", &flags);
    project.train("last", &format!("{flags} --ema off"));
    let [state, model, last] = ["averaged/state", "averaged/model", "last/model"]
        .map(|file| Weights::open(project.path(format!("{file}.safetensors"))).unwrap());
    // Scoring has lent the average to the model after each step.
    assert!(last.names().all(|name| state.floats(name).unwrap() == last.floats(name).unwrap()));
    let averaged = Vec::from_iter(state.names().filter_map(|name| name.strip_prefix("average.")));
    assert!(averaged.contains(&"rpn.head.cls_logits.bias") && !averaged.iter().any(|name| name.contains("running")));
    for name in averaged {
        assert!(model.floats(name).unwrap() == state.floats(&format!("average.{name}")).unwrap(), "{name}");
    }
    assert!(!project.have_same_weights(["averaged/model.safetensors", "last/model.safetensors"]));
}

#[test]
fn a_budget_without_room_for_the_average_trains_without_one() {
    let (project, flags) = (Project::new(), format!("{SMALL} --optimizer sgd --steps 30 --budget 160MiB"));
    project.train("last", &format!("{flags} --ema off --stop-at 2"));
    let (_, messages) = project.train("tight", &format!("{flags} --stop-at 1"));
    assert!(messages.contains("no room for an average"), "{messages}");
    project.train("tight", "--resume --stop-at 2");
    project.assert_same_runs(["last", "tight"]);

    project.train("offloaded", &format!("{flags} --host-limit 1GiB --stop-at 1"));
    let state = Weights::open(project.path("offloaded/state.safetensors")).unwrap();
    assert!(state.names().any(|name| name.starts_with("average.")));
}

/// At the widest photos and the most mask RoIs, one image at a time, and with nothing on the host.
#[test]
fn the_default_model_and_its_average_fit_a_card_of_2_gb() {
    let steps = |device: &Device| {
        let options = MaskRcnnOptions::new(80).dtype(DType::BF16);
        let (mut model, mut optimizer) = (MaskRcnn::new(options, &mut Init::new(device, 0)), AdamW::new(4e-4));
        let trained = || model.parameters().into_iter().filter(|(_, param)| param.is_trainable());
        let copies: Selection = trained().map(|(name, param)| (name, Param::new(param.tensor().detach()))).collect();
        let followed = Selection::from_iter(trained());
        let mut average = Ema::new(copies, &followed, 0.999)?;
        let image = || Image::new("", Tensor::zeros([3, 800, 1333], DType::U8, device));
        let mask = Mask::from_fn([1333, 800], [0, 0, 40, 40], |_, _| true);
        let target = Target::new(vec![mask.bbox()], vec![1], vec![mask]);
        let batch = Batch::new((0..36).map(|_| image()).collect(), vec![target; 36]);
        (0..2).try_for_each(|_| {
            let (_, gradients) = model.gradients(&batch, 1, &mut Generator::new(0))?;
            optimizer.step(&mut model, gradients)?;
            average.update(&followed)
        })
    };
    assert!(plan::fits(plan::usable(Bytes(2_000_000_000)), Recompute::AsNeeded, steps).unwrap());
}
