import csv
import os

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from samestep.distributed import hardware
from samestep.distributed.settings import DeviceSettings
from samestep.errors import UserError
from samestep.processes import importing

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

WORDS = [f"w{number}" for number in range(40)]
CHAT = """{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}
{%- if add_generation_prompt %}<assistant> {% endif %}"""


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run tests/test_gpu.py on CUDA, and not on the stand-in")
    parser.addoption("--ranks", type=int, choices=(1, 2, 4), help="that it spreads a run over. Two, or four GPUs")


def pytest_sessionstart(session):
    if session.config.getoption("--real-gpu"):
        try:
            found = hardware.gpus(DeviceSettings({}))
        except UserError as error:
            pytest.exit(str(error), 1)
        if not found:
            pytest.exit("torch finds no GPU here. `make test-slow` runs the same tests on a stand-in.", 1)


def pytest_report_header(config):
    if config.getoption("--real-gpu"):
        cards = ", ".join(f"{name} (driver {driver})" for name, driver, _ in hardware.cards())
        return f"{hardware.installed()}, on {cards}"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests' modules import all the libraries, which no garbage collection should scan again and again."""
    with importing():
        return (yield)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_template.py")


def write_table(path, rows, header=("text", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def random_rows(count, seed, labels="abcdef"):
    """Texts of 1 to 40 words, in which a label's own word is common."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        words = rng.choice(WORDS, rng.integers(1, 40))
        words[rng.random(len(words)) < 0.3] = WORDS[index % len(labels)]
        rows.append((" ".join(words), labels[index % len(labels)]))
    return rows


def random_pairs(count, seed):
    """Answers of 1 to 100 words, which count on from the prompt's last."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        prompt, length = rng.integers(0, 40, rng.integers(1, 9)), [1, 100, 2, 7, 30][index % 5]
        rows.append([" ".join(WORDS[n % 40] for n in part) for part in (prompt, prompt[-1] + 1 + np.arange(length))])
    return rows


def write_images(folder, count, seed, labels=("cat", "dog", "owl")):
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.integers(0, 160, (*rng.integers(24, 48, 2), 3), dtype=np.uint8)
        pixels[..., index % len(labels) % 3] += 90
        path = folder / labels[index % len(labels)] / f"{index:02}.{'png' if index % 2 else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Tokens go to a new folder, and models stay where they are."""
    os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))  # noqa: PTH118
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A folder with a very small BERT and its tokenizer."""
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    """A folder with a very small decoder. Its tokenizer has a chat template."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("gpt")
    vocabulary = {word: index for index, word in enumerate(["<end>", "<unk>", "<user>", "<assistant>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=CHAT)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(vocabulary), n_positions=160, n_embd=16, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for split, count in [("train", 29), ("val", 11)]:
        write_table(root / f"{split}.csv", random_pairs(count, count), ("prompt", "completion"))
    return root


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    write_table(root / "train.csv", random_rows(29, 0))
    write_table(root / "val.csv", random_rows(11, 1))
    return root


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    write_images(root / "train", 29, 0)
    write_images(root / "val", 11, 1)
    return root


@pytest.fixture(scope="session")
def text(bert, tables):
    """A text job with dropout. Its epoch has global batches of 12, 12 and 5."""
    model = ["task=text_classification", f"model.name={bert}", "optimizer.lr=3e-3"]
    return [*model, f"data.root={tables}", "data.global_batch_size=12", "trainer.max_epochs=2"]


@pytest.fixture(scope="session")
def lm(gpt, pairs):
    """The same for a language model, with very uneven answers."""
    model = ["task=causal_lm", f"model.name={gpt}", "optimizer.lr=1e-2", "task.max_new_tokens=6"]
    return [*model, f"data.root={pairs}", "data.global_batch_size=12", "trainer.max_epochs=2"]


@pytest.fixture(scope="session")
def image(folders):
    """The same for images, with BatchNorm and augmentation too."""
    model = ["model.name=timm/test_resnet", "model.pretrained=false", "model.options.drop_rate=0.3"]
    data = [f"data.root={folders}", "data.global_batch_size=12", "data.image_size=48", "data.augment=strong"]
    return [*model, *data, "optimizer.lr=3e-3", "trainer.max_epochs=2"]


@pytest.fixture
def url(tmp_path):
    """`tmp_path` as a URL. Its files are of the class that S3's are, which lacks parts of Python's file interface."""
    import fsspec

    local = fsspec.filesystem("file")

    class Remote(fsspec.AbstractFileSystem):
        protocol, root_marker = "remote", "/"
        ls, info, cat_file = local.ls, local.info, local.cat_file

    fsspec.register_implementation("remote", Remote, clobber=True)
    return f"remote://{tmp_path}"
