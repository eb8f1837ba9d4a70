"""A tiny, randomly initialized BERT, saved as a Hugging Face model directory."""

import re
import string

import transformers as tf

from langcbm.bottleneck.judge.hypotheses import is_negated
from langcbm.training.distillation.english import GRAMMAR_RULES, WORD_FAMILIES
from tests.tiny import SCHEMA_FILE


def make_encoder(directory):
    text = " ".join([str(GRAMMAR_RULES), str(WORD_FAMILIES), SCHEMA_FILE.read_text()])
    # Words outside the grammar, which `SentenceGenerator` therefore uses as distractors.
    distractors = [f"xx{first}{second}" for first in "abcd" for second in string.ascii_lowercase]
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = [
        *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *sorted({*re.findall("[a-z]+", text), *letters, *string.punctuation, *distractors}),
        *(f"##{letter}" for letter in letters),
    ]
    tf.BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(directory)
    config = tf.BertConfig(
        vocab_size=len(tokens),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        initializer_range=0.1,
    )
    tf.set_seed(0)
    model = tf.BertModel(config)
    # As in a pretrained encoder, negation words have similar embeddings. Learning that is too slow.
    negation_ids = [index for index, token in enumerate(tokens) if is_negated(token)]
    embeddings = model.embeddings.word_embeddings.weight.data
    embeddings[negation_ids] = 3 * embeddings[tokens.index("not")]
    model.save_pretrained(directory)
    return directory
