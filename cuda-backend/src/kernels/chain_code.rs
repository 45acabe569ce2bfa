//! Writes a chain's kernel, from the parts in `map.cu`.

use std::collections::BTreeSet;

use ebbtide_device::{
    CudaSource, DType,
    kernels::{Chain, Formula, MapOp, Source, Term},
};

use crate::compiler::NO_CONTRACTION;

static PARTS: CudaSource = source!("walk.cuh", "map.cu");

/// The source of the kernel `chain`, which depends only on the chain's form. Offsets have 64 bits if `is_wide`.
#[doc(hidden)]
pub fn chain_code(chain: &Chain, is_wide: bool) -> String {
    let mut kernel = Writer { arrays: chain.results.len(), ..Writer::default() };
    for (index, term) in chain.terms.iter().enumerate() {
        let cell = kernel.cell(chain, term);
        kernel.for_each += &format!("Cell t{index} = {cell};\n");
    }
    let Writer { functions, mut before, mut for_each, arrays, settings } = kernel;
    let mut after = String::new();
    for (output, &result) in chain.results.iter().enumerate() {
        before += &format!("{} a{output};\n", run_of(chain.terms[usize::from(result)].dtype));
        for_each += &format!("a{output}.set(j, t{result});\n");
        after += &format!("a{output}.write(share.in(job, {output}));\n");
    }
    let (parts, functions) = (PARTS.code(), String::from_iter(functions));
    let index = if is_wide { "long long" } else { "unsigned" };
    format!(
        "{parts}{NO_CONTRACTION}namespace formulas {{\n{functions}}}\n\
         ANY_KERNEL(chain, (const Job<{index}, {arrays}, {settings}> job), (job)) {{\n\
         if (thread_index() >= job.walk.count) return;\n\
         Share<{index}, {arrays}> share(job);\n\
         {before}UNROLLED(j, 8) {{\n{for_each}}}\n{after}}}\n"
    )
}

#[derive(Default)]
struct Writer {
    functions: BTreeSet<String>,
    /// What a thread does once, and then for each element `j`.
    before: String,
    for_each: String,
    /// How many have their numbers so far.
    arrays: usize,
    settings: usize,
}

impl Writer {
    /// An expression for a term.
    fn cell(&mut self, chain: &Chain, term: &Term) -> String {
        let Source::Op(op, operands) = term.source else {
            let array = next(&mut self.arrays);
            self.before += &format!("{} a{array};\na{array}.read(share.in(job, {array}));\n", run_of(term.dtype));
            return format!("a{array}.get(j)");
        };
        let operands = &operands[..op.arity()];
        let dtype_of = |operand: u8| chain.terms[usize::from(operand)].dtype;
        let widened = |&operand: &u8| format!("widen<{}>(t{operand})", dtype_of(operand).code());
        let narrow = format!("narrow<{}>", term.dtype.code());
        match (op, op.formula()) {
            (MapOp::Fill(_), _) if term.dtype.is_float() => format!("{narrow}({})", self.float()),
            (MapOp::Fill(_), _) => format!("(Cell){}", self.word()),
            (MapOp::Count { .. }, _) => format!("(Cell)({} + {})", self.word(), self.position()),
            (MapOp::Bernoulli { .. }, _) => format!("is_drawn({}, {}, {})", self.word(), self.position(), self.float()),
            (_, None) if dtype_of(operands[0]) == term.dtype => format!("t{}", operands[0]),
            (_, None) => format!("{narrow}({})", widened(&operands[0])),
            (_, Some(formula)) => {
                let settings = Vec::from_iter(formula.settings.iter().map(|_| self.float()));
                let (convert, name, operands) = match formula.on_integers.filter(|_| chain.is_exact(term)) {
                    Some(text) => (
                        if term.dtype == DType::U8 { "(unsigned char)" } else { "(Cell)" },
                        self.define(formula, "int", text),
                        Vec::from_iter(operands.iter().map(|operand| format!("(int)t{operand}"))),
                    ),
                    None => (
                        &*narrow,
                        self.define(formula, "float", formula.on_floats),
                        operands.iter().map(widened).collect(),
                    ),
                };
                format!("{convert}(formulas::{name}({}))", [operands, settings].concat().join(", "))
            }
        }
    }

    /// Gives the name of a function that computes `text` on operands of the type `number`.
    fn define(&mut self, formula: &Formula, number: &str, text: &str) -> String {
        let name = format!("{}_{number}", formula.name);
        let operands = formula.operands.iter().map(|operand| format!("{number} {operand}"));
        let parameters =
            Vec::from_iter(operands.chain(formula.settings.iter().map(|setting| format!("float {setting}"))));
        let (parameters, text) = (parameters.join(", "), in_single_precision(text));
        self.functions.insert(format!("DEVICE {number} {name}({parameters}) {{ return {text}; }}\n"));
        name
    }

    fn word(&mut self) -> String {
        format!("job.settings[{}]", next(&mut self.settings))
    }

    fn float(&mut self) -> String {
        format!("job.setting({})", next(&mut self.settings))
    }

    fn position(&mut self) -> String {
        format!("share.in(job, {}).position(j)", next(&mut self.arrays))
    }
}

fn next(count: &mut usize) -> usize {
    *count += 1;
    *count - 1
}

fn run_of(dtype: DType) -> String {
    let element = ["unsigned char", "unsigned short", "unsigned"][dtype.size() / 2];
    format!("Run<{}, {element}>", dtype.code())
}

/// C would take `0.5` for a `double`.
fn in_single_precision(formula: &str) -> String {
    let is_in_number = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mark = |piece: &str| match piece.contains('.') {
        true => {
            let end = piece.trim_end_matches(|letter| !is_in_number(letter)).len();
            format!("{}f{}", &piece[..end], &piece[end..])
        }
        false => piece.into(),
    };
    formula.split_inclusive(|letter| !is_in_number(letter)).map(mark).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_decimal_numbers_get_a_suffix() {
        assert_eq!(super::in_single_precision("f(-1.0, ln_1p(x) != 0) * 12.25"), "f(-1.0f, ln_1p(x) != 0) * 12.25f");
    }
}
