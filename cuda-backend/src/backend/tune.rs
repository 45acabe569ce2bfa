// TEMP
use std::{collections::HashSet, sync::LazyLock};

use ebbtide_device::{Array, Backend, CudaCall, Kernel, Result};
use parking_lot::Mutex;

static TUNE: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("TUNE").ok());
static SEEN: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

impl super::Cuda {
    pub(super) fn tune(&self, kernel: &dyn Kernel, call: &CudaCall<'_>) -> Result<()> {
        let Some(variants) = &*TUNE else { return Ok(()) };
        let show = |arrays: &[Array]| {
            let one = |a: &Array| format!("{}{:?}{}", a.dtype, a.shape, if a.is_contiguous() { "" } else { "'" });
            arrays.iter().take(5).map(one).collect::<Vec<_>>().join(" ").replace(", ", ",")
        };
        let any: &dyn std::any::Any = kernel;
        let extra = any
            .downcast_ref::<ebbtide_device::kernels::MatMul>()
            .map_or("", |it| if it.accumulate { "+=" } else { "" });
        let key = format!("{}{extra} {} -> {}", kernel.name(), show(call.inputs), show(call.outputs));
        println!("CALL\t{key}");
        if !SEEN.lock().insert(key.clone()) {
            return Ok(());
        }
        let time = || -> Result<f64> {
            self.dispatch(kernel, call)?;
            self.dispatch(kernel, call)?;
            self.mark()?;
            (0..4).try_for_each(|_| self.dispatch(kernel, call))?;
            self.mark()?;
            Ok(self.take_marks()?[1].as_secs_f64() * 1e6 / 4.0)
        };
        let mut line = format!("TUNE\t{key}\t{:.1}", time()?);
        for variant in variants.split(';').filter(|it| !it.is_empty()) {
            let (filter, settings) = variant.split_once(':').unwrap();
            if !kernel.name().contains(filter) {
                continue;
            }
            let pairs = || settings.split(',').map(|it| it.split_once('=').unwrap());
            // SAFETY: temporary.
            pairs().for_each(|(name, value)| unsafe { std::env::set_var(format!("K_{name}"), value) });
            line += &format!("\t{settings}:{:.1}", time().unwrap_or(9e9));
            // SAFETY: temporary.
            pairs().for_each(|(name, _)| unsafe { std::env::remove_var(format!("K_{name}")) });
        }
        println!("{line}");
        Ok(())
    }
}
