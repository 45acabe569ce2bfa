//! Which chains get a kernel. A card takes a tenth of a second to compile each form, so a program whose graph keeps
//! changing must not ask for a new one at every step. The others run op by op, to the same bits.

use std::collections::{HashMap, HashSet};

use ebbtide_device::kernels::{Chain, Form};

/// So many forms get a kernel at first sight. Later ones must have come up often, and at last none gets one.
const AT_FIRST_SIGHT: usize = 256;
const OFTEN: usize = 64;
const MAX_FORMS: usize = 1024;
const MAX_CANDIDATES: usize = 4096;

#[derive(Default)]
pub(super) struct Forms {
    admitted: HashSet<Form>,
    /// How often each has come up.
    candidates: HashMap<Form, usize>,
}

impl Forms {
    pub fn admit(&mut self, chain: &Chain) -> bool {
        let form = chain.form();
        if self.admitted.contains(&form) {
            return true;
        } else if self.admitted.len() >= MAX_FORMS {
            return false;
        } else if self.admitted.len() >= AT_FIRST_SIGHT {
            if self.candidates.len() >= MAX_CANDIDATES {
                self.candidates.clear();
            }
            let times = self.candidates.entry(form.clone()).or_default();
            *times += 1;
            if *times < OFTEN {
                return false;
            }
        }
        self.admitted.insert(form)
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_device::{
        DType,
        kernels::{MapOp, Source, Term},
    };

    use super::*;

    fn chain(number: usize) -> Chain {
        let op = |bit: usize| if number >> bit & 1 == 1 { MapOp::Exp } else { MapOp::Tanh };
        let term = |bit| Term { source: Source::Op(op(bit), [0; 3]), dtype: DType::F32 };
        Chain { terms: (0..16).map(term).collect(), ..Chain::default() }
    }

    #[test]
    fn a_changing_graph_gets_few_kernels_and_a_steady_one_gets_its_own() {
        let mut forms = Forms::default();
        assert_eq!((0..10_000).filter(|&number| forms.admit(&chain(number))).count(), AT_FIRST_SIGHT);
        assert!(forms.admit(&chain(0)) && forms.candidates.len() <= MAX_CANDIDATES);
        assert_eq!((1..).find(|_| forms.admit(&chain(20_000))), Some(OFTEN));
        let steady = (30_000..32_000).filter(|&number| (0..OFTEN).any(|_| forms.admit(&chain(number))));
        assert!(steady.count() < MAX_FORMS);
        assert_eq!(forms.admitted.len(), MAX_FORMS);
    }
}
