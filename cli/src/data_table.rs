//! Tables by class, for a terminal.

/// The first column is aligned left and the others right. Control characters are escaped, since names come from data.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
    let plain = |cell: String| cell.chars().take(60).map(escape).collect::<String>();
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).map(|row| row.map(plain)).collect();
    let widths: [_; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let cell = |(at, (cell, width)): (usize, (&String, usize))| match at {
        0 => format!("{cell:<width$}"),
        _ => format!("  {cell:>width$}"),
    };
    rows.iter().map(|row| row.iter().zip(widths).enumerate().map(cell).collect::<String>() + "\n").collect()
}
