use serde_json::{Value, json};

use super::*;

fn document(name: &str) -> Value {
    let path = format!("{}/../tests/goldens/models/{name}.json", env!("CARGO_MANIFEST_DIR"));
    source::read(Path::new(&path)).unwrap()
}

pub(crate) fn model(name: &str) -> Model {
    Model::parse(&document(name), None, None).unwrap()
}

fn changed(name: &str, fields: Value) -> Result<Model> {
    let mut document = document(name);
    document.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Model::parse(&document, None, None)
}

#[track_caller]
fn assert_near(found: f64, billions: f64, within: f64) {
    assert!((found / 1e9 / billions - 1.0).abs() < within, "{found} is not {billions} billion");
}

/// Makers round the active ones, and differ in which of the two tables they count among them.
#[test]
fn parameters_are_those_that_the_makers_publish() {
    for (name, all, active) in [
        ("llama-3-70b", 70.6, 70.6),
        ("deepseek-v3", 671.0, 37.0),
        ("deepseek-v4-flash", 284.0, 13.0),
        ("mixtral-8x7b", 46.7, 12.9),
        ("gpt-oss-120b", 116.8, 5.1),
        ("gemma-3-27b", 27.0, 27.0),
        ("llama-4-maverick", 400.0, 17.0),
        ("qwen3-next-80b", 80.0, 3.9),
        ("jamba", 52.0, 12.0),
        ("nemotron-3-nano", 31.6, 3.6),
        ("mamba-codestral-7b", 7.3, 7.3),
    ] {
        let model = model(name);
        assert_near(model.parameters(), all, 0.01);
        assert_near(model.active_parameters() - model.output_head / 2.0, active, 0.07);
    }
}

#[test]
fn a_token_takes_kv_only_in_the_layers_that_attend() {
    for (name, bytes) in [
        ("llama-3-70b", 327_680),
        ("deepseek-v3", 70_272),
        ("mixtral-8x7b", 131_072),
        // Jamba's paper gives 4 GiB for a context of 256 Ki.
        ("jamba", 16_384),
        ("qwen3-next-80b", 12 * 2 * 2 * 256 * 2),
        ("nemotron-3-nano", 6 * 2 * 2 * 128 * 2),
        ("mamba-codestral-7b", 0),
    ] {
        assert_eq!(model(name).token_bytes(), f64::from(bytes), "{name}");
    }
}

#[test]
fn a_recurrent_layer_keeps_its_state_and_its_last_three_inputs() {
    assert_eq!(model("nemotron-3-nano").state_bytes, f64::from(23 * (4 * 4096 * 128 + 2 * 3 * 6144)));
    assert_eq!(model("qwen3-next-80b").state_bytes, f64::from(36 * (2 * 32 * 128 * 128 + 2 * 3 * 8192)));
}

#[test]
fn each_family_has_its_windows_in_the_right_layers() {
    let windowed = |model: Model| model.caches.iter().filter(|cache| cache.forgets).count();
    assert_eq!(["gemma-3-27b", "gpt-oss-120b", "llama-4-maverick", "jamba"].map(model).map(windowed), [52, 18, 36, 0]);
    for (fields, count) in [
        (json!({ "sliding_window": 4096 }), 80),
        (json!({ "sliding_window": 4096, "use_sliding_window": false }), 0),
        (json!({ "sliding_window": 4096, "use_sliding_window": true, "max_window_layers": 70 }), 10),
        (json!({ "sliding_window": 9, "num_hidden_layers": 2, "layer_types": ["attention", "sliding_attention"] }), 1),
    ] {
        assert_eq!(windowed(changed("llama-3-70b", fields).unwrap()), count);
    }
}

#[test]
fn sparse_attention_keeps_every_token_and_an_indexers_key() {
    let model = changed("deepseek-v3", json!({ "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64 }));
    let model = model.unwrap();
    assert_eq!(model.token_bytes(), f64::from(70_272 + 61 * 132));
    assert!(model.caches[0].reach == Some(2048) && !model.caches[0].forgets);
}

#[test]
fn weights_and_kv_take_the_bytes_of_their_format() {
    assert_near(model("llama-3-70b").weight_bytes(), 141.1, 0.001);
    assert_near(model("deepseek-v3").weight_bytes(), 673.0, 0.001);
    // Its checkpoint has 60.8 GiB.
    assert_near(model("gpt-oss-120b").weight_bytes(), 65.3, 0.005);

    let by_flags = Model::parse(&document("llama-3-70b"), Some(WeightDtype::Fp8), Some(KvDtype::Fp8));
    let scheme = json!({ "quant_algo": "FP8", "kv_cache_quant_algo": "FP8" });
    for model in [by_flags, changed("llama-3-70b", json!({ "quantization_config": scheme }))] {
        let model = model.unwrap();
        assert_near(model.weight_bytes(), 72.7, 0.001);
        assert_eq!(model.token_bytes(), 163_840.0);
    }
}

#[test]
fn nvfp4_has_more_scales_and_a_list_of_projections_spares_attention() {
    let scheme = json!({ "quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.self_attn.q_a_proj"] });
    let precision = changed("deepseek-v3", json!({ "quantization_config": scheme })).unwrap().precision;
    assert_eq!([precision.mixing.bytes(), precision.experts.bytes()], [2.0, 0.5625]);
    assert_eq!(model("deepseek-v4-flash").precision.kv, KvDtype::Fp8);
}

#[test]
fn steps_own_names_for_kv_heads_and_layers_with_experts_are_read() {
    let fields = json!({ "num_key_value_heads": null, "num_attention_groups": 8, "moe_layers_enum": "0, 31" });
    let step = changed("mixtral-8x7b", fields).unwrap();
    assert_eq!(step.token_bytes(), 131_072.0);
    assert_eq!(step.experts.all, model("mixtral-8x7b").experts.all / 16.0);
}

#[test]
fn what_is_wrong_or_not_modelled_is_refused_by_name() {
    for (fields, cause) in [
        (json!({ "hidden_size": null }), "lacks hidden_size"),
        (json!({ "num_attention_heads": 0 }), "lacks num_attention_heads"),
        (json!({ "num_key_value_heads": [8, 4] }), "has [8,4] for num_key_value_heads"),
        (json!({ "vocab_size": -1 }), "has -1 for vocab_size"),
        (json!({ "num_hidden_layers": 100_000 }), "has 100000 layers"),
        (json!({ "layer_types": ["full_attention"] }), "fewer than its 80 layers"),
        (json!({ "layer_types": ["conv"] }), "of the kind conv"),
        (json!({ "full_attention_interval": 4 }), "recurrent layers of a kind"),
        (json!({ "num_experts": 2, "num_experts_per_tok": 3 }), "chooses 3 of 2"),
        (json!({ "quantization_config": { "quant_method": "hqq" } }), "give --weight-dtype"),
        (json!({ "is_encoder_decoder": true }), "only decoders"),
    ] {
        let refusal = changed("llama-3-70b", fields).unwrap_err().message;
        assert!(refusal.contains(cause), "{refusal}");
    }
}
