use serde_json::json;

use super::*;

const WORDS: [&str; 4] = ["one", "two", "three", "four"];

#[test]
fn both_ways_learn_the_text_and_write_a_folder_that_loads() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu().unwrap());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let config = json!({
        "vocab_size": 4, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
        "max_position_embeddings": 8, "eos_token_id": null,
    });
    let vocabulary = serde_json::Map::from_iter((0..).zip(WORDS).map(|(token, word)| (word.into(), json!(token))));
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "one"},
    });
    fs::write(path("config.json"), config.to_string()).unwrap();
    fs::write(path("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(path("text"), WORDS.repeat(10).join(" ")).unwrap();
    let build = || Llama::new(LlamaConfig::open(path("config.json")).unwrap(), &mut Init::new(&device, 1));
    build().save_published(&folder).unwrap();

    let loss = |model: &Llama| {
        let [tokens, targets] = [[0, 1, 2, 3], [1, 2, 3, 0]].map(|row| Tensor::from_slice(&row, [1, 4], &device));
        model.loss(tokens, targets, DType::F32).item::<f32>().unwrap()
    };
    for (out, flags) in [("full", &[][..]), ("adapters", &["--lora"])] {
        let words = ["llama", &path("text"), &path(out), "--model", &path(""), "--prompt", "two three"];
        let args = Args::parse_from([&words, flags].concat());
        let written = run(&args, &device).unwrap();
        assert!(written.starts_with("two three ") && written.split(' ').count() == 8, "{written}");
        let model = build();
        if args.lora { lora::load(&model, path(out)) } else { model.load_published(path(out)) }.unwrap();
        assert!(loss(&model) < loss(&build()) - 0.01, "{out}");
        assert!(run(&args, &device).unwrap_err().to_string().contains("not empty"));
    }
}
