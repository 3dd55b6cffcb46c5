import json

import pytest
import torch
import transformers

from jori.infra.errors import UserError
from jori.infra.models.embedder import Embedder

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] red cup dog".split()


def tiny_model(folder, pooling, modules=("Transformer", "Pooling", "Normalize")):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes))
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "Pooling").mkdir()
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{name}", "path": name} for name in modules],
        "Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return lambda text: model.eval()(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]


def test_paraphrases_are_close_in_korean_and_english(small_embedder):
    texts = [
        "What color is the cup on the desk? Red",
        "What is the color of the cup that stands on the desk? Red",
        "책상 위에 있는 컵은 무슨 색인가요? 빨간색",
        "책상 위 컵의 색깔은 무엇입니까? 빨간색",
        "우산을 든 사람은 몇 명인가요? 두 명",
    ]
    alike = Embedder(small_embedder, None).similarities(texts)
    assert min(alike[0][1], alike[2][3]) > 0.9 and alike[0][2] > 0.8 and alike[2][4] < 0.5
    assert [row[place] for place, row in enumerate(alike)] == [1] * 5


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[0]),
        ({"pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
    ],
)
def test_a_model_pools_its_own_way_whatever_the_padding(tmp_path, pooling, pool):
    tokens_of = tiny_model(tmp_path, pooling)
    expected = torch.cosine_similarity(pool(tokens_of("dog")), pool(tokens_of("red cup " * 3)), 0).item()
    embedder = Embedder(str(tmp_path), None)
    # The last is in a batch of its own, and is cut to the model's length.
    alike = embedder.similarities(["dog", *["red cup " * 3] * 63, "red cup " * 500])
    assert alike[0][1:] == pytest.approx([expected] * 64, abs=1e-4)
    assert embedder.similarities([]) == []


def test_a_model_that_would_be_run_wrongly_is_refused(tmp_path):
    tiny_model(tmp_path, {"pooling_mode": "mean"}, ("Transformer", "Pooling", "Dense"))
    with pytest.raises(UserError, match="its modules are Transformer, Pooling, Dense"):
        Embedder(str(tmp_path), None)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(UserError, match=r"it has no modules\.json"):
        Embedder(str(tmp_path), None)
