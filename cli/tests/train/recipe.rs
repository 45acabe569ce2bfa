use std::sync::Arc;

use ebbtide::{
    nn::Ema,
    prelude::*,
    vision::{
        Batch, Depth, MaskRcnn, MaskRcnnOptions,
        data::{CocoDataset, Dataset, Loader, LoaderOptions, Resize},
    },
};

use crate::{Project, SMALL};

#[test]
fn the_recipe_is_this_loop() {
    let project = Project::new();
    let varied = "--scale-jitter 0.7,1.4 --color-jitter 0.2 --copy-paste 0.6 --vertical-flip on --quarter-turns on";
    project.train("run", &format!("{SMALL} --steps 20 --stop-at 3 --ema 0.15 {varied}"));

    let (device, photos) = (Device::cpu().unwrap(), Arc::new(CocoDataset::open(project.path("data/train")).unwrap()));
    let options = MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8).size(32).frozen_parts(0);
    let mut init = Init::new(&device, 0);
    let mut model = MaskRcnn::new(options, &mut init);
    let (mut optimizer, schedule) = (AdamW::new(4e-4).weight_decay(0.05), Schedule::cosine(4e-4, 20).warm_up(2));
    let mut ema = Ema::new(MaskRcnn::new(options, &mut Init::new(&device, 1)), &model, 0.0).unwrap();
    let batches = LoaderOptions::new(2).shrink_to(Resize::new(32)).scale_jitter(0.7, 1.4).color_jitter(0.2);
    let loader = Loader::new(photos.clone(), batches.copy_paste(0.6).vertical_flip(true).quarter_turns(true)).unwrap();
    for (step, samples) in loader.take(3).enumerate() {
        let losses = model.losses(&Batch::from_samples(samples.unwrap(), &device), init.generator()).unwrap();
        optimizer.set_lr(schedule.at(step));
        optimizer.step(&mut model, losses.total().backward().unwrap()).unwrap();
        ema.set_decay([0.0, 1.0 / 11.0, 0.15_f32.into()][step]);
        ema.update(&model).unwrap();
    }
    ema.module.save_model(project.path("model.safetensors"), photos.classes()).unwrap();
    assert!(project.have_same_weights(["run/model.safetensors", "model.safetensors"]));
}

#[test]
fn weights_that_overflow_f16_are_not_blamed_on_the_learning_rate() {
    let (project, device) = (Project::new(), Device::cpu().unwrap());
    let model =
        MaskRcnn::new(MaskRcnnOptions::new(1).backbone(Depth::ResNet18).channels(8), &mut Init::new(&device, 1));
    let (_, stem) = model.parameters().remove(0);
    stem.set(stem.tensor().detach() * 1e6).unwrap();
    model.save_model(project.path("hot.safetensors"), &["other".into()]).unwrap();
    let flags = "--weights hot.safetensors --size 32 --batch 2 --steps 2 --dtype f16";
    project.assert_refused("run", flags, "try --dtype f32 or bf16\n");
}

#[test]
fn an_image_with_1000_objects_trains() {
    let project = Project::new();
    let objects: Vec<_> = (0..1000).map(|at| (at % 2, [at % 40 * 4, at / 40 * 5, 3, 4])).collect();
    project.write_split("train", &["left", "right"], &[[160, 128]], &objects);
    let flags = "--backbone resnet18 --backbone-weights none --channels 8 --size 128 --batch 1 --steps 2 --stop-at 1";
    project.train("run", flags);
    let step = project.log("run", "step").remove(0);
    assert!(step["mask_rois"] == 128 && step["loss"].as_f64().unwrap() > 0.0, "{step}");
}

#[test]
fn fine_tuning_names_what_it_skips_and_resumes_without_the_first_file() {
    let (project, device) = (Project::new(), Device::cpu().unwrap());
    let options = MaskRcnnOptions::new(1).backbone(Depth::ResNet18).channels(16);
    let first = project.path("first.safetensors");
    MaskRcnn::new(options, &mut Init::new(&device, 1)).save_model(&first, &["other".into()]).unwrap();
    let flags = "--weights first.safetensors --size 32 --batch 2 --steps 3";
    let (_, messages) = project.train("straight", &format!("{flags} --stop-at 2"));
    assert!(messages.contains("roi_heads.box_predictor.cls_score.weight"), "{messages}");
    project.train("halves", &format!("{flags} --stop-at 1"));
    std::fs::remove_file(first).unwrap();
    project.train("halves", "--resume --stop-at 2");
    project.assert_same_runs(["straight", "halves"]);
}

#[test]
fn a_mobilenet_run_records_its_backbone_and_resumes() {
    let project = Project::new();
    let flags = "--backbone mobilenet-v3 --backbone-weights none --channels 8 --size 32 --batch 2 --steps 3";
    project.train("straight", &format!("{flags} --stop-at 2"));
    project.train("halves", &format!("{flags} --stop-at 1"));
    project.assert_refused("halves", "--resume --backbone resnet18", r#"--backbone is "mobilenet-v3""#);
    project.train("halves", "--resume --stop-at 2");
    project.assert_same_runs(["straight", "halves"]);
}

#[test]
fn flags_that_make_no_run_are_refused() {
    let project = Project::new();
    for (flags, cause) in [
        ("--steps 2 --epochs 2", "cannot be used with"),
        ("--weights a --backbone resnet18", "cannot be used with"),
        ("--backbone mobilenet-v3", "needs --backbone-weights"),
        ("--weights absent.pth", "absent.pth"),
        ("--channels 12", "a multiple of 8"),
        ("--scale-jitter 2", "two numbers"),
        ("--scale-jitter 2,1", "within 0.1 to 10"),
        ("--color-jitter 2", "a number from 0 to 1"),
        ("--copy-paste nan", "a number from 0 to 1"),
        ("--ema 1", "below 1"),
        ("--patience 0", "a number of steps from 1 up"),
        ("--size 64 --tile 64", "cannot be used with"),
        ("--tile 8", "a side from 32 to 8192"),
        ("--tile off --scale 2", "takes no --scale"),
        ("--scale 1e30", "the scale is from 0.01 to 8"),
        ("--tile 64 --tile-overlap 33", "overlap by at most 32"),
        ("--lr nan", "not a positive number"),
    ] {
        project.assert_refused("run", flags, cause);
    }
}
