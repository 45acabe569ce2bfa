//! One line of text as pixels, in the embedded DejaVu Sans.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef, ScaleFont, point};

const MAX_CHARACTERS: usize = 48;

static FONT: LazyLock<FontRef> =
    LazyLock::new(|| FontRef::try_from_slice(dejavu::sans::regular()).expect("the embedded font is valid"));

/// The first characters of a line, `height` pixels high.
pub(super) struct Text {
    glyphs: Vec<ab_glyph::Glyph>,
    pub(super) width: usize,
}

impl Text {
    pub(super) fn new(line: &str, height: usize) -> Self {
        let (font, mut x) = (FONT.as_scaled(height as f32), 0.0);
        let glyphs = line.chars().take(MAX_CHARACTERS).map(|character| {
            let mut glyph = font.scaled_glyph(if character.is_control() { ' ' } else { character });
            glyph.position = point(x, font.ascent());
            x += font.h_advance(glyph.id);
            glyph
        });
        Self { glyphs: glyphs.collect(), width: x.ceil() as usize }
    }

    /// Calls `ink(x, y, coverage)` with pixels counted from the line's top left corner.
    pub(super) fn draw(self, mut ink: impl FnMut(usize, usize, f32)) {
        for outline in self.glyphs.into_iter().filter_map(|glyph| FONT.outline_glyph(glyph)) {
            let corner = outline.px_bounds().min;
            outline.draw(|x, y, coverage| {
                ink((corner.x + x as f32) as usize, (corner.y + y as f32) as usize, coverage.min(1.0));
            });
        }
    }
}
