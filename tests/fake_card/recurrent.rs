//! The launchers of recurrent layers accept their arrays, and launch one kernel a step.

use ebbtide::prelude::*;
use ebbtide_testing::FakeCuda;

#[test]
fn each_step_is_one_kernel_each_way() {
    FakeCuda::default().run(|| {
        let device = Device::cuda(0).unwrap();
        let (init, options) = (&mut Init::new(&device, 0), RecurrentOptions::new().layers(2).bidirectional());
        let (lstm, gru) = (Lstm::new(3, 5, options, init), Gru::new(3, 1, options.without_bias(), init));
        for (dtype, suffix) in [(DType::F32, "f32"), (DType::BF16, "bf16"), (DType::F16, "f16")] {
            for (steps, lengths) in [(7, None), (2, Some(Tensor::from_slice(&[1, 2], [2], &device))), (0, None)] {
                let x = Tensor::ones([steps, 2, 3], dtype, &device);
                lstm.forward_with(x.clone(), None, lengths.clone()).0.sum_all().backward().unwrap();
                gru.forward_with(x.clone(), None, lengths).1.sum_all().backward().unwrap();
                no_grad(|| [lstm.forward(x.clone()).0, gru.forward(x).0]).iter().for_each(|y| y.check().unwrap());
            }
            device.sync().unwrap();
            for cell in ["lstm", "gru"] {
                let launches = ["forward", "backward"].map(|pass| FakeCuda::count(&format!("{cell}_{pass}_{suffix}")));
                assert_eq!(launches, [2 * 4 * 9, 4 * 9], "{cell} in {dtype}");
            }
        }
    });
}
