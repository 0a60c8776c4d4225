"""Images count by their pixels, whatever a client calls them."""

import io

import pytest
from PIL import Image

from .engine import prompt
from .models import IMAGE_TOKENS, save_model_with_eyes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_with_eyes(tmp_path_factory.mktemp("eyes"))


def showing(colour, before=100, after=1, **fields):
    """The image's tokens follow two more than so many."""
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "PNG")
    words = [*(f"w{token}" for token in prompt(before)), "<start_of_image>", *(f"w{t}" for t in prompt(100, after))]
    return {"text": " ".join(words), "image_data": file.getvalue()} | fields


def test_images(start, model):
    first = start(model, skip_tokenizer_init=False, enable_multimodal=True)
    red = first.ask(None, **showing("red"))
    green = first.ask(None, **showing("green", mm_hashes=["ca7"]))
    assert red.logprobs != pytest.approx(green.logprobs, abs=0.01)
    assert first.ask(None, **showing("blue", mm_hashes=["ca7"])).cached > 256, "SGLang takes the word"

    engine = start(model, skip_tokenizer_init=False, enable_multimodal=True)
    assert engine.ask(None, **showing("red")).check(red) == 256
    engine.flush()
    assert engine.hit(None, **showing("blue", mm_hashes=["ca7"])) == 96
    engine.flush()
    assert engine.hit(None, **showing("yellow")) == 96
    engine.flush()
    # The first two chunks are the same, and the second ends within the image.
    assert 64 < engine.hit(None, **showing("red", after=2)) <= 103 < 128 < 100 + IMAGE_TOKENS
