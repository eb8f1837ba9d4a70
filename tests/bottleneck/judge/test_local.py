"""Compares each scorer with an unbatched forward pass of a tiny untrained model."""

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from langcbm.bottleneck.judge import local
from langcbm.bottleneck.judge.hypotheses import HypothesisBuilder, build_judge_messages
from langcbm.bottleneck.judge.judge import open_judge
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.statements import normalize_statement
from langcbm.errors import LangCBMError

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<|assistant|>", "[INST]"]
TEMPLATE = "<s>[INST]{{ messages[0].content }}</s><|assistant|>"
STATEMENTS = ["nothing here is navy", "a wide bar", "two spots, one red, lie on green ground"]


def save_model(
    kind, model_directory, template=TEMPLATE, labels=("neutral", "ENTAILMENT", "contradiction")
):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        ["yes", "no", build_judge_messages("", "")[0]["content"]], trainer
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 2)]
    )
    tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(model_directory)
    tf.set_seed(0)
    build_model(kind, tokenizer.get_vocab_size(), labels).save_pretrained(model_directory)
    return model_directory


def build_model(kind, vocabulary_size, labels):
    if kind == "chat":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = tf.LlamaConfig(
            vocab_size=vocabulary_size, num_hidden_layers=2, initializer_range=0.2, **sizes
        )
        return tf.LlamaForCausalLM(config)
    if kind == "seq2seq":
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1}
        config = tf.T5Config(vocab_size=vocabulary_size, decoder_start_token_id=0, **sizes)
        return tf.T5ForConditionalGeneration(config)
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    config = tf.BartConfig(
        vocab_size=vocabulary_size,
        d_model=32,
        init_std=0.2,
        pad_token_id=0,
        id2label=dict(enumerate(labels)),
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return tf.BartForSequenceClassification(config)


@pytest.fixture(scope="module", params=["chat", "seq2seq", "entailment"])
def model_directory(request, tmp_path_factory):
    return save_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def scorer(model_directory):
    return local.load_local_scorer(model_directory)


@torch.inference_mode()
def score_unbatched(scorer, text, hypothesis):
    model, tokenizer = scorer.model, scorer.tokenizer
    if isinstance(scorer, local.NliScorer):
        pair = tokenizer(text, hypothesis, return_tensors="pt").to(model.device)
        return model(**pair).logits.softmax(-1)[0, 1].item()
    ids = torch.tensor([scorer.encode_prompt(text, hypothesis)], device=model.device)
    generation = model.generate(
        ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    probabilities = generation.logits[0][0].softmax(-1)
    words = [tokenizer.decode(token).strip().lower() for token in range(len(tokenizer))]
    return probabilities[[word == "yes" for word in words]].sum().item()


def test_batching_and_prefix_cache_do_not_change_scores(model_directory, schema, monkeypatch):
    monkeypatch.setattr(local, "get_dtype", lambda: torch.float32)
    monkeypatch.setattr(local, "_HYPOTHESIS_BATCH_SIZE", 4)
    scorer = local.load_local_scorer(model_directory)
    judge_request = HypothesisBuilder(schema, shortlist=False).build_request("bar is wide")
    expected = [
        score_unbatched(scorer, judge_request.premise, hypothesis.text)
        for hypothesis in judge_request.hypotheses
    ]
    assert len(expected) % 4 == 1, "the last batch should hold a single hypothesis"
    assert max(expected) / min(expected) > 1.01
    assert next(scorer.score_requests([judge_request])) == pytest.approx(expected, rel=1e-4)


def test_scores_do_not_depend_on_other_statements(scorer, schema):
    judge_requests = [
        HypothesisBuilder(schema, shortlist=True).build_request(statement)
        for statement in STATEMENTS
    ]
    separate_scores = [
        next(scorer.score_requests([judge_request])) for judge_request in reversed(judge_requests)
    ]
    assert list(scorer.score_requests(judge_requests)) == separate_scores[::-1]


@given(
    st.lists(st.sampled_from([*SPECIAL_TOKENS, "<", "/s>", '"', "\n", "\uff1c", " "]), max_size=8)
)
def test_premise_escapes_special_tokens_and_quotation_marks(scorer, schema, pieces):
    text = (
        HypothesisBuilder(schema, shortlist=True)
        .build_request(normalize_statement("bar" + "".join(pieces)))
        .premise
    )
    ids = scorer.tokenizer(text, add_special_tokens=False)["input_ids"]
    assert min(ids) >= len(SPECIAL_TOKENS)
    assert not {'"', "\n"} & set(text)


def test_model_that_accepts_everything_matches_nothing(model_directory, schema):
    judge = open_judge(JudgeSettings(model=str(model_directory), threshold=1e-30), schema)
    assert judge.match_statements(STATEMENTS) == dict.fromkeys(STATEMENTS, ())


@pytest.mark.parametrize(
    ("kind", "defect", "message"),
    [
        ("chat", {"template": None}, "no chat template"),
        ("entailment", {"labels": ("sad", "glad")}, "no `entailment` label"),
    ],
)
def test_load_local_scorer_rejects_unsuitable_model(tmp_path, kind, defect, message):
    with pytest.raises(LangCBMError, match=message):
        local.load_local_scorer(save_model(kind, tmp_path, **defect))
