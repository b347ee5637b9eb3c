"""`autotest models` without ranks: its names, the tiny models, and the options that it varies."""

import ast
import json
from dataclasses import replace

import pytest
import transformers

from autotest._cli.main import main
from autotest._models.transformers.batches import generations, ragged_batch
from autotest._models.transformers.building import Rejected, make_config, random_model, skeleton
from autotest._models.transformers.cases import ModelCase, candidates, trial_of, tried_out
from autotest._models.transformers.names import select
from autotest._models.transformers.script import dict_source
from autotest._models.transformers.shrinking import shrunk
from autotest._models.transformers.whole_text import whole_text_mismatch

pytestmark = pytest.mark.filterwarnings("ignore")


def tiny(model_type, given=None, ranks=2):
    found = shrunk(model_type, given, ranks)
    assert not found.lacking
    return skeleton(model_type, found.settings)


def varied(model_type):
    base = ModelCase(model_type, shrunk(model_type, None, 2).settings)
    first = trial_of(base)
    return {each.option: tried_out(each, first, 2) for each in candidates(base, 2)}


def saved(tmp_path, config, encoding="utf-8"):
    path = tmp_path / "config.json"
    path.write_text(config if isinstance(config, str) else config.to_json_string(False), encoding=encoding)
    return str(path)


@pytest.mark.parametrize("ranks", [2, 4])
def test_grouped_heads_stay_grouped_and_divide_among_the_ranks(ranks):
    grouped, plain = tiny("mistral", ranks=ranks).config, tiny("llama", ranks=ranks).config
    assert (grouped.num_attention_heads, grouped.num_key_value_heads) == (2 * ranks, ranks)
    assert plain.num_attention_heads == plain.num_key_value_heads == 2 * ranks


def test_every_kind_of_layer_stays():
    assert set(tiny("gemma3_text").config.layer_types) == {"sliding_attention", "full_attention"}
    dense, sparse = tiny("deepseek_v3").model.layers
    assert not hasattr(dense.mlp, "experts") and hasattr(sparse.mlp, "shared_experts")
    assert len({tuple(type(each) for each in layer.children()) for layer in tiny("jamba").model.layers}) == 3


def test_a_range_of_looped_layers_stays():
    model = tiny("inkling2_loop_text")
    assert model.config.loop_layer_index_start < model.config.loop_layer_index_end
    assert all(weight.numel() for weight in model.parameters())


def test_a_scripts_options_keep_their_texts():
    text = "one  'two'\t\"three\" \0\n\n \u2028 " * 30
    settings = {"a": 1, "prompt": text, "inner": {"b": [text, 2]}, "layers": list(range(99)), "c": None}
    assert ast.literal_eval(dict_source(settings)) == settings


def test_tied_weights_stay_tied():
    model = tiny("gemma")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_size_that_the_defaults_leave_out_is_filled_in():
    assert tiny("deepseek_v2").config.num_experts_per_tok == 2


def test_a_model_that_cannot_be_built_says_why():
    with pytest.raises(Rejected, match="KeyError: 'no such'"):
        shrunk("llama", {"hidden_act": "no such"}, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_config_keeps_its_options_and_loses_its_code(tmp_path, encoding):
    config = transformers.PhiConfig(qk_layernorm=True, resid_pdrop=0.1, auto_map={"AutoConfig": "x.Y"})
    [found] = select([saved(tmp_path, config, encoding)])
    small = tiny("phi", found.given).config
    assert small.qk_layernorm and small.hidden_size == 64 and not small.resid_pdrop
    assert "auto_map" not in found.given


def test_a_users_sizes_that_do_not_divide_still_do_not():
    given = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 50257}
    small = tiny("llama", given).config
    assert (small.num_attention_heads, small.num_key_value_heads, small.vocab_size % 2) == (9, 3, 1)


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "qwen3_moe", "qwen3_next", "gemma3", "bamba", "gpt_oss"]
)
def test_a_config_as_transformers_saves_it_shrinks(tmp_path, model_type):
    saved(tmp_path, make_config(model_type, {}))
    [found] = select([str(tmp_path)])
    assert sum(each.numel() for each in tiny(model_type, found.given).parameters()) < 2_000_000


def test_only_options_that_change_the_model_are_varied():
    options = varied("olmo")
    assert {name for name, each in options.items() if isinstance(each, ModelCase)} == {
        *("tie_word_embeddings=True", "attention_bias=True", "clip_qkv=0.5", "vocab_size=129")
    }
    assert varied("llama")["pretraining_tp=None"] is None


def test_only_training_gives_an_odd_vocabulary_more_than_the_first_batch():
    base = ModelCase("llama", shrunk("llama", None, 2).settings)
    cases = [base, *candidates(base, 2)]
    assert [case.option for case in cases if case.is_thorough] == ["", "vocab_size=129"]
    assert [case.option for case in cases if replace(case, task="generate").is_thorough] == [""]
    first = generations(skeleton("llama", cases[-1].settings), 1, 2, 0)[0]
    assert {0, 63, 64, 65, 128} <= set(first.text[0].tolist())  # the row without padding


def test_an_option_that_the_plain_model_rejects_is_dropped():
    assert "raised TypeError" in varied("deepseek_v3")["num_experts_per_tok=None"]


def test_a_glob_leaves_out_models_that_only_wrap_a_text_model():
    assert [each.model_type for each in select(["gemma3", "gemma3n*"])] == ["gemma3", "gemma3n_text"]


@pytest.mark.parametrize(
    ("arguments", "file", "words"),
    [
        (["qwne3"], None, "the nearest are qwen3"),
        (["vit"], None, "not a causal language model"),
        (["gone/config.json"], None, "No such file"),
        (["llama", "--ranks=1"], None, "at least 2 ranks"),
        (["llam?", "--plan=ep"], None, "none of these models has a plan for ep"),
        ([], '{"model_type": "llama",', "not the JSON of a config"),
        ([], "[1]", 'has a "model_type"'),
        ([], json.dumps({"model_type": "own", "auto_map": {}}), "remote code is never run"),
    ],
)
def test_a_wrong_command_line_names_the_cause(tmp_path, capsys, arguments, file, words):
    assert (
        main(["models", *arguments, *([saved(tmp_path, file)] if file else []), f"--out={tmp_path}/out"]) == 2
    )
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_ragged_batch_has_what_hides_faults():
    model = tiny("llama")
    ids, mask, labels, _ = ragged_batch(model, 1, 3, 0).values()
    assert ids.shape[1] % 2 and set(mask.sum(1).tolist()) == {9, 13}
    assert {0, 41, 42, 43, 83, 84, 85, 86, 127} <= set(ids[mask == 1].tolist())  # 128 rows on 3 ranks
    assert ((labels == -100) & (mask == 1)).any()
    assert len({int((part[:, 1:] != -100).sum()) for part in labels.chunk(2)}) == 1


def test_a_tie_among_the_keys_of_sparse_attention_is_no_fault_of_the_cache():
    model = random_model("deepseek_v32", shrunk("deepseek_v32", None, 2).settings, 0).eval()
    generation = generations(model, 1, 2, 0)[0]
    assert whole_text_mismatch(model, generation) is None

    def first_key_while_decoding(_, args, indices):
        return indices * 0 if indices.shape[1] == 1 else indices

    model.model.layers[1].self_attn.indexer.register_forward_hook(first_key_while_decoding)
    assert whole_text_mismatch(model, generation).op.startswith("model.layers.1.self_attn")
