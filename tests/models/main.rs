//! Tiny versions of well-known models, written as a user would. Each must give PyTorch's loss and gradients, and the
//! same bits within a budget. scripts/model_fixtures.py writes the references, from the models of transformers.

mod detr;
mod layers;
mod mamba;
mod support;
mod swin;
mod t5;
mod wav2vec2;
mod whisper;

fn main() {
    let models = [t5::cases(), swin::cases(), detr::cases(), whisper::cases(), wav2vec2::cases(), mamba::cases()];
    ebbtide_testing::run(models.concat());
}
