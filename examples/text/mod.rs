//! What the examples that fine-tune a language model share.

use std::{fs, iter, path::Path};

use ebbtide::{Error, Result};
use tokenizers::Tokenizer;

/// The file's text, whichever system wrote it.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    let text = str::from_utf8(&bytes).map_err(|cause| Error::file(path, format!("it is not UTF-8 text: {cause}")))?;
    if text.contains('\0') {
        return Err(Error::file(path, "it holds NUL bytes, as UTF-16 does: save it as UTF-8"));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if text.trim().is_empty() { Err(Error::file(path, "it holds no text")) } else { Ok(text) }
}

/// Cuts a text about every `bytes`, since the tokenizer takes 100 times the memory of what it is given. Each cut is at
/// the end of a word, which no token of GPT-2's crosses.
pub fn pieces(mut text: &str, bytes: usize) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let mut gaps = text.match_indices([' ', '\n']).map(|(at, _)| at);
        let end = gaps.find(|&at| at >= bytes && !text[..at].ends_with(char::is_whitespace));
        let piece;
        (piece, text) = text.split_at(end.unwrap_or(text.len()));
        (!piece.is_empty()).then_some(piece)
    })
}

pub fn open_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path).map_err(|cause| Error::file(path, cause))?;
    // A tokenizer that was saved after use remembers a length, and would cut or pad the whole text to it.
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| Error::file(path, cause))?;
    Ok(tokenizer)
}

/// The tokens of a text of any length, without special ones.
pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<i32>> {
    let mut tokens = Vec::new();
    for piece in pieces(text, 1 << 16) {
        let encoded = tokenizer.encode_fast(piece, false).map_err(Error::invalid)?;
        tokens.extend(encoded.get_ids().iter().map(|token| token.cast_signed()));
    }
    Ok(tokens)
}

/// Makes a folder, or takes an empty one, so that nothing is overwritten.
pub fn claim(folder: &Path) -> Result<()> {
    let entries = fs::create_dir_all(folder).and_then(|()| folder.read_dir());
    match entries.map_err(|cause| Error::file(folder, cause))?.next() {
        None => Ok(()),
        Some(_) => Err(Error::file(folder, "it is not empty: choose another OUT")),
    }
}
