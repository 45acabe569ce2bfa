//! Modules, layers, optimisers and weight files, on each device.

mod batch_norm;
mod checksums;
mod compact_adamw;
mod custom_optimizers;
mod ema;
mod epilogue;
mod gpt2;
mod groups;
mod initial_weights;
mod layers;
mod llama;
mod lora;
mod loss_scale;
mod modules;
mod not_finite;
mod optimizer_bits;
mod optimizer_files;
mod optimizers;
mod pytorch_files;
mod recurrent;
mod recurrent_net;
mod recurrent_values;
mod sample_layers;
mod shards;
mod step_memory;
mod support;
mod volumes;
mod weights;

fn main() {
    let groups = [
        batch_norm::cases(),
        checksums::cases(),
        compact_adamw::cases(),
        custom_optimizers::cases(),
        ema::cases(),
        epilogue::cases(),
        gpt2::cases(),
        groups::cases(),
        initial_weights::cases(),
        layers::cases(),
        llama::cases(),
        lora::cases(),
        loss_scale::cases(),
        modules::cases(),
        not_finite::cases(),
        optimizer_bits::cases(),
        optimizer_files::cases(),
        optimizers::cases(),
        pytorch_files::cases(),
        recurrent::cases(),
        recurrent_values::cases(),
        sample_layers::cases(),
        volumes::cases(),
        shards::cases(),
        step_memory::cases(),
        weights::cases(),
    ];
    ebbtide_testing::run(groups.concat());
}
