//! The average of the weights. `recipe.rs` has its values.

use ebbtide::nn::Weights;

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
