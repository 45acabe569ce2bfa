use ebbtide::prelude::*;
use ebbtide_testing::{Case, cases};

use crate::support::{names, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        layers_built_in_16_bits_are_the_rounded_ones_and_never_take_more,
        fields_give_names,
        generics_tuples_and_enums,
        modes_reach_every_layer,
        freezing_stops_gradients,
        tuples_are_modules
    ]
}

fn fields_give_names(device: &Device) {
    #[derive(Module)]
    struct Net {
        r#type: Param,
        #[module(name = "conv.0.0")]
        conv: Conv2d,
        #[module(skip)]
        _label: String,
        #[module(flatten)]
        norm: BatchNorm2d,
        grid: Vec<[Param; 2]>,
        absent: Option<Linear>,
        present: Option<Box<dyn Module>>,
    }
    let init = &mut Init::new(device, 0);
    let tied = Param::new(init.constant([1], 0.0));
    let net = Net {
        r#type: tied.clone(),
        conv: Conv2d::new(1, 1, 1, init).without_bias(),
        _label: String::new(),
        norm: BatchNorm2d::new(1, init),
        grid: vec![[tied.clone(), tied.clone()]],
        absent: None,
        present: Some(Box::new(Linear::new(1, 1, init))),
    };
    let expected = "type conv.0.0.weight weight bias running_mean running_var grid.0.0 grid.0.1 \
                    present.weight present.bias";
    assert_eq!(names(&net).join(" "), expected);
    assert_eq!(net.parameters().iter().filter(|(_, param)| param.id() == tied.id()).count(), 3);
}

fn generics_tuples_and_enums(device: &Device) {
    #[derive(Module)]
    struct Unit;
    #[derive(Module)]
    struct Tuple<M, Tag, const N: usize>(#[module(skip)] Tag, [M; N]);
    #[derive(Module)]
    enum Tree<M> {
        Empty,
        Leaf(M),
        Pair(M, Unit, M),
        Branch { children: Vec<Tree<M>> },
    }
    let param = || Param::new(random([1], 0, device));
    let children = vec![Tree::Empty, Tree::Leaf(param()), Tree::Pair(param(), Unit, param())];
    let net = Tuple("no module", [Tree::Branch { children }]);
    assert_eq!(names(&net), ["1.0.children.1", "1.0.children.2.0", "1.0.children.2.2"]);
    assert_eq!(net.0, "no module");
}

fn modes_reach_every_layer(device: &Device) {
    #[derive(Module)]
    enum Net {
        Deep { layers: Vec<[Option<Box<Dropout>>; 1]> },
    }
    let mut net = Net::Deep { layers: vec![[Some(Box::new(Dropout::new(1.0, &mut Init::new(device, 0))))]] };
    for (training, expected) in [(false, 3.0), (true, 0.0)] {
        net.set_training(training);
        let Net::Deep { layers } = &net;
        assert_eq!(read(&layers[0][0].as_ref().unwrap().forward(Tensor::from_slice(&[3f32], [1], device))), [expected]);
    }
}

fn freezing_stops_gradients(device: &Device) {
    let init = &mut Init::new(device, 0);
    let (first, second) = (Conv2d::new(2, 2, 1, init), BatchNorm2d::new(2, init));
    let gradients = || second.forward(first.forward(random([2, 2, 3, 3], 0, device))).sum_all().backward().unwrap();
    first.freeze();
    assert!(gradients().get(&first.weight).is_none());
    assert_eq!(gradients().len(), 2);
    first.unfreeze();
    second.unfreeze();
    assert_eq!(gradients().len(), 4);
    assert!(!second.running_mean.is_trainable());
}

fn tuples_are_modules(device: &Device) {
    let init = &mut Init::new(device, 0);
    let encoder = vec![(Linear::new(1, 1, init), RmsNorm::new(1, init), Dropout::new(1.0, init))];
    let decoder = Param::new(init.constant([1], 3.0));
    encoder[0].1.weight.set(init.constant([1], 2.0)).unwrap();
    let gradients = (encoder[0].1.weight.tensor() * decoder.tensor()).backward().unwrap();

    let mut both = (encoder, decoder);
    assert_eq!(names(&both), ["0.0.0.weight", "0.0.0.bias", "0.0.1.weight", "1"]);
    both.set_training(false);
    Sgd::new(1.0).step(&mut both, gradients).unwrap();
    let (encoder, decoder) = both;
    assert_eq!([read(&encoder[0].1.weight.tensor()), read(&decoder.tensor())], [[-1.0], [1.0]]);
    assert_eq!(read(&encoder[0].2.forward(decoder.tensor())), [1.0]);
}

fn layers_built_in_16_bits_are_the_rounded_ones_and_never_take_more(device: &Device) {
    let build = |init: &mut Init| {
        (Conv2d::new(3, 5, 3, init), BatchNorm2d::new(5, init), Linear::new(33, 7, init), Embedding::new(512, 64, init))
    };
    let dtypes =
        |module: &dyn Module| Vec::from_iter(module.parameters().iter().map(|(_, param)| param.tensor().dtype()));
    for dtype in [DType::BF16, DType::F16] {
        device.reset_peak();
        let narrow = build(&mut Init::new(device, 7).dtype(dtype));
        let stats = device.memory_stats();
        assert_eq!(stats.peak_allocated, stats.allocated);
        assert!(narrow.3.weight.is_trainable());

        let rounded = build(&mut Init::new(device, 7));
        rounded.freeze_as(dtype).unwrap();
        assert_eq!((dtypes(&narrow), snapshot(&narrow)), (dtypes(&rounded), snapshot(&rounded)));
    }
}
