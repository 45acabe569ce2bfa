use ebbtide::plan::{self, Recompute};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, pre_tokenizers::byte_level::ByteLevel,
};

use super::{text::pieces, *};

#[test]
fn any_line_end_is_read_and_utf_16_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| fs::write(&file, bytes).map(|()| read_text(file.path())).unwrap();
    assert_eq!(read("\u{feff}a\r\nb\r\rc\n".as_bytes()).unwrap(), "a\nb\n\nc\n");
    assert!(read(b"a\0b\0").unwrap_err().to_string().contains("UTF-16"));
}

#[test]
fn cuts_change_no_token() {
    // Tokens are merged only within these.
    let words = |text: &str| {
        let mut text = PreTokenizedString::from(text);
        ByteLevel::default().add_prefix_space(false).pre_tokenize(&mut text).unwrap();
        let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Vec::from_iter(splits.into_iter().map(|(word, ..)| word.to_owned()))
    };
    let text = "  It's   12 o'clock.\n\n\n\tSo\u{a0} \u{3000}\n窓。\n窓 's \n x  ";
    assert_eq!(pieces(text, 1).count(), 8);
    for bytes in 1..text.len() {
        assert_eq!(Vec::from_iter(pieces(text, bytes).flat_map(words)), words(text), "{bytes}");
    }
}

#[test]
fn the_budget_holds_each_published_size() {
    for (width, layers) in [(768, 6), (768, 12), (1024, 24), (1280, 36), (1600, 48)] {
        let mut config = Gpt2Config::small();
        (config.width, config.layers, config.heads) = (width, layers, width / 64);
        let device = Device::dry();
        let _model = Gpt2::new(config, &mut Init::new(&device, 0));
        for dtype in [DType::BF16, DType::F32] {
            let train = |device: &Device| {
                let (mut model, mut optimizer) = (Gpt2::new(config, &mut Init::new(device, 0)), AdamW::new(5e-5));
                let tokens = Tensor::zeros([8, 256], DType::I32, device);
                (0..2).try_for_each(|_| {
                    let gradients = model.loss(tokens.clone(), tokens.clone(), dtype).backward()?;
                    optimizer.step(&mut model, gradients)
                })
            };
            let budget = budget_for(device.memory_stats().allocated);
            assert!(plan::fits(budget, Recompute::AsNeeded, train).unwrap(), "{layers} layers in {dtype}");
        }
    }
}

#[test]
fn a_folder_with_anything_in_it_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    (0..2).for_each(|_| claim(&folder.path().join("out")).unwrap());
    assert!(claim(folder.path()).unwrap_err().to_string().contains("not empty"));
}
