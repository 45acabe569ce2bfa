use ebbtide::{
    prelude::*,
    vision::{Depth, ResNet},
};
use ebbtide_testing::FakeCuda;

#[test]
fn a_first_stage_is_fused_only_on_hopper_and_only_if_none_of_it_trains() {
    for arch in [86, 90] {
        let machine = FakeCuda::default().with("ARCH", arch).with("DRIVER", 13000);
        machine.install(13, "lib", &["libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libcudnn_graph.so.9"]);
        machine.run(|| {
            let device = Device::best().unwrap();
            let mut resnet = ResNet::with_frozen_norms(Depth::ResNet50, &mut Init::new(&device, 0));
            for (frozen_parts, dtype, is_fused) in
                [(0, DType::BF16, false), (1, DType::BF16, false), (2, DType::F32, false), (2, DType::BF16, arch == 90)]
            {
                resnet.freeze_first(frozen_parts);
                resnet.forward(Tensor::zeros([2, 3, 32, 32], dtype, &device)).check().unwrap();
                let launches = ["first_block", "middle_block", "last_block"].map(FakeCuda::count);
                assert_eq!(launches, [usize::from(is_fused); 3], "{frozen_parts} frozen parts in {dtype}");
            }
        });
    }
}
