use ebbtide::{
    Result,
    prelude::*,
    vision::{Batch, MaskRcnn, MaskRcnnOptions},
};

pub const CLASSES: usize = 90;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Mask R-CNN on 36 images of 800 px, with SGD and momentum.
#[derive(Clone, Copy, Debug)]
pub struct StandardStep {
    pub dtype: DType,
    pub checkpointed: bool,
    pub mask_rois: usize,
    pub micro_batch: usize,
}

pub const PLAIN: StandardStep =
    StandardStep { dtype: DType::BF16, checkpointed: false, mask_rois: 420, micro_batch: 36 };
pub const CHECKPOINTED: StandardStep = StandardStep { checkpointed: true, ..PLAIN };
/// Every image has all the mask RoIs that it can.
pub const CROWDED: usize = 36 * 128;

impl StandardStep {
    pub fn prepare(self, device: &Device) -> impl FnMut() -> Result<()> + use<> {
        let options = MaskRcnnOptions::new(CLASSES).dtype(self.dtype).checkpointed(self.checkpointed);
        let mut model = MaskRcnn::new(options.dry_mask_rois(self.mask_rois), &mut Init::new(device, 0));
        let (mut generator, mut optimizer) = (Generator::new(1), Sgd::new(1e-4).momentum(0.9));
        let mut batch = Batch::random(36, 800, 0, CLASSES, &mut generator, device);
        batch.targets.fill(Batch::random(1, 800, 10, CLASSES, &mut generator, device).targets.remove(0));
        move || {
            let (_, gradients) = model.gradients(&batch, self.micro_batch, &mut generator)?;
            optimizer.step(&mut model, gradients)
        }
    }

    /// The second step is the first with momentum in memory.
    pub fn run_twice(self, device: &Device) -> Result<()> {
        let mut step = self.prepare(device);
        step().and_then(|()| step())
    }
}
