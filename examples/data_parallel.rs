//! Trains a small classifier on several GPUs, or on one when it is run by itself.
//!
//! ```sh
//! cargo build --release --example data_parallel
//! torchrun --standalone --nproc-per-node 2 --no-python target/release/examples/data_parallel
//! ```

use ebbtide::{Result, parallel::World, prelude::*};

/// A point in the square, and whether it lies within a circle.
fn point(index: usize) -> Result<([f32; 2], i32)> {
    let mut generator = Generator::new(index as u64);
    let [x, y] = [(); 2].map(|()| (generator.next_u64() % 2001) as f32 / 1000.0 - 1.0);
    Ok(([x, y], i32::from(x * x + y * y < 0.6)))
}

fn main() -> Result<()> {
    let world = World::join()?;
    let device = world.device();
    // With its own seed, each rank would have its own dropout masks. The broadcast makes the weights equal.
    let init = &mut Init::new(device, world.rank() as u64);
    let (mut net, mut optimizer) = ([Linear::new(2, 64, init), Linear::new(64, 2, init)], AdamW::new(0.02));
    world.broadcast(&net)?;

    // The batch is that of all ranks together, so their number does not change what is learnt.
    let loader = DataLoader::new(4800, 240, |index| Ok(point(index)?)).shuffle(0).shard(world.rank(), world.size());
    for epoch in 0..5 {
        let (batches, mut total) = (loader.epoch(epoch)?, Tensor::zeros([], DType::F32, device));
        let count = batches.len() * world.size();
        for batch in batches {
            let (points, labels): (Vec<_>, Vec<_>) = batch?.into_iter().unzip();
            let x = Tensor::from_slice(points.as_flattened(), [labels.len(), 2], device);
            let labels = Tensor::from_slice(&labels, [labels.len()], device);
            let loss = net[1].forward(net[0].forward(x).relu()).cross_entropy(labels);
            total = total + loss.clone().detach();
            let gradients = world.backward(&net, loss)?;
            optimizer.step(&mut net, gradients)?;
        }
        let loss = world.all_reduce(total)?.item::<f32>()? / count as f32;
        if world.rank() == 0 {
            println!("epoch {epoch}, {world:?}: loss {loss:.4}");
        }
    }
    Ok(())
}
