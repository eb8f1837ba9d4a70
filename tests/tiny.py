"""Tiny real LLaVA and SmolVLM models, and a task of coloured shapes that they learn in seconds."""

import random
import string
from pathlib import Path

import transformers as tf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.images.decode import hash_pixels
from langcbm.images.preprocessing import ImageSettings

IMAGE_SIZE = 32
IMAGE_SETTINGS = ImageSettings(size=IMAGE_SIZE)
PROMPT = "Describe this."
SCHEMA_FILE = Path(__file__).with_name("shapes.yaml")
SCHEMA = Schema.load(SCHEMA_FILE)
COLOURS = {"blue": "#0000c8", "light blue": "#80d0ff", "light green": "#80ff80"}

# Like the real ones, SmolVLM's template writes its own start token and LLaVA's ends no answer.
_CONTENT = (
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)
CHAT_TEMPLATES = {
    "smolvlm": f"<s>{{% for message in messages %}}User: {_CONTENT}</s>{{% endfor %}}Assistant:",
    "llava": "{% for message in messages %}USER: <image> {{ message.content[0].text }} "
    "{% endfor %}ASSISTANT:",
}


def make_base_model(architecture, directory):
    """Save a randomly initialised model, with its processor, as a user's local directory."""
    tf.set_seed(0)
    tokenizer = _tokenizer(architecture)
    vision = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": IMAGE_SIZE,
        "patch_size": 8,
    }
    text = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        pad_token_id=tokenizer.pad_token_id,
    )
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    template = CHAT_TEMPLATES[architecture]
    if architecture == "smolvlm":
        config = tf.Idefics3Config(
            vision_config=vision, text_config=text, image_token_id=image_token, scale_factor=2
        )
        processor = tf.Idefics3Processor(
            tf.Idefics3ImageProcessorPil(), tokenizer, chat_template=template
        )
    else:
        config = tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**vision),
            text_config=text,
            image_token_index=image_token,
        )
        processor = tf.LlavaProcessor(
            tf.CLIPImageProcessorPil(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE),
            tokenizer,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=template,
        )
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _tokenizer(architecture):
    """Byte-level for SmolVLM. For LLaVA, like SentencePiece, which marks a text's first word."""
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = Tokenizer(models.BPE())
    if architecture == "smolvlm":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        marked = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([marked, pre_tokenizers.Punctuation()])
        tokenizer.decoder, alphabet = decoders.Metaspace(), [*string.printable, "ü", "赤"]
    corpus = [f" {concept.sentence}" for concept in SCHEMA.concepts]
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *marks],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([*corpus, f"User: {PROMPT}Assistant:"], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=marks,
    )


def draw_image(annotation, rng):
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), COLOURS[annotation["colour"]])
    drawing = ImageDraw.Draw(image)
    if annotation["bar"] == "yes":
        drawing.rectangle((0, 12, IMAGE_SIZE, 20), "black")
    if "red" in annotation["spots"]:
        drawing.rectangle((0, 0, 15, 8), "red")
    if "yellow" in annotation["spots"]:
        drawing.rectangle((16, 24, IMAGE_SIZE, IMAGE_SIZE), "yellow")
    for _ in range(3):  # so that no two images are identical
        drawing.point((rng.randrange(IMAGE_SIZE), rng.randrange(IMAGE_SIZE)), "grey")
    return image


def make_examples(directory, train=96, validation=48, test=24):
    rng = random.Random(0)
    examples = []
    for index, split in enumerate(
        ["train"] * train + ["validation"] * validation + ["test"] * test
    ):
        annotation = {
            "colour": rng.choice(list(COLOURS)),
            "bar": rng.choice(["yes", "no"]),
            "spots": tuple(spot for spot in ("red", "yellow") if rng.random() < 0.5),
        }
        label = "leaf" if annotation["colour"] == "light green" else "sky"
        label = "barred" if annotation["bar"] == "yes" else label
        image, path = draw_image(annotation, rng), directory / split / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        examples.append(
            Example(f"row {index}", str(path), hash_pixels(image), label, split, annotation)
        )
    return examples
