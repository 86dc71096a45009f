"""Small generated data sets for the manual, one in the files of each built-in task."""

import csv
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle")
OPINIONS = {  # For each topic, a complaint and a compliment.
    "battery": ("the battery dies by noon", "the battery lasts all week"),
    "delivery": ("it arrived late and dented", "it arrived early"),
    "price": ("it costs far too much", "the price is fair"),
    "sound": ("the sound is awful", "the sound is wonderful"),
}
QUESTIONS = {
    "battery": ("How often must I charge the {}?", "Can I take the {} camping?", "Will the {} get through a day?"),
    "delivery": ("How soon will I have the {}?", "Is the {} packed well?", "Can I trust the {}'s courier?"),
    "price": ("Can a student afford the {}?", "Is the {} a bargain?", "Should I wait for a sale on the {}?"),
    "sound": ("Is the {} good for music?", "How is the {}'s bass?", "Can I enjoy podcasts on the {}?"),
}
PRODUCTS = ("radio", "phone", "laptop", "speaker", "tablet")
CITIES = ("Oslo", "Lima", "Cairo", "Tokyo", "New York", "Cape Town", "Buenos Aires")
DAYS = ("Monday", "Tuesday", "Friday", "Sunday")
REQUESTS = ("Book a flight to {} on {}", "Is it raining in {} this {}", "I need a hotel in {} for {} night")


def write_examples(folder: Path) -> Iterator[tuple[str, str]]:
    """Write the data sets, which are the same every time. Yields the name and a description of each."""
    draws = random.Random(0)
    for split, count in (("train", 40), ("val", 10)):
        for shape, number in itertools.product(SHAPES, range(count)):
            _draw(shape, draws, folder / "photos" / split / shape / f"{number:03}.png")
    yield "photos", "pictures of three shapes, in a folder for each class"
    for number, shape in enumerate(SHAPES):
        _draw(shape, draws, folder / "new_photos" / f"{number}.png")
    yield "new_photos", "one more of each shape, without labels"

    with _file(folder / "reviews" / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label", "topics", "stars"), *_reviews(draws)])
    _file(folder / "new_reviews.csv").write_text(
        'text\n"The sound is wonderful, and so is the price."\nAn awful radio.\n'
    )
    yield "reviews", "texts with a label, topics and stars"
    yield "new_reviews.csv", "two more texts, without labels"

    _file(folder / "trips" / "train.conll").write_text("\n".join(_tagged_sentences(draws)))
    yield "trips", "sentences with their cities and days tagged"

    _file(folder / "chats" / "train.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in _chats(draws)))
    yield "chats", "questions about orders, each with its answer"

    with _file(folder / "questions" / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("anchor", "positive", "negative"), *_questions(draws)])
    yield "questions", "questions about products, each with a review that answers it and one that does not"


def _file(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _draw(shape: str, draws: random.Random, path: Path) -> None:
    light = tuple(draws.randint(170, 255) for _ in range(3))
    dark = tuple(draws.randint(0, 130) for _ in range(3))
    image = Image.new("RGB", (64, 64), light)
    circle = (draws.randint(26, 38), draws.randint(26, 38), draws.randint(16, 24))
    corners = {"circle": 64, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon(circle, corners, rotation=draws.randint(-15, 15), fill=dark)
    image.save(_file(path))


def _reviews(draws: random.Random) -> list[tuple[str, str, str, int]]:
    """A review has one or two opinions of the same kind, and two make it stronger."""
    choices = [*itertools.permutations(OPINIONS, 1), *itertools.permutations(OPINIONS, 2)]
    rows = []
    for product, topics, is_happy in itertools.product(PRODUCTS, choices, (False, True)):
        text = f"I bought this {product}, and {', and '.join(OPINIONS[topic][is_happy] for topic in topics)}."
        if is_happy:
            rows.append((text, "positive", " ".join(sorted(topics)), 3 + len(topics)))
        else:
            rows.append((text, "negative", " ".join(sorted(topics)), 3 - len(topics)))
    return draws.sample(rows, len(rows))


def _questions(draws: random.Random) -> list[tuple[str, str, str]]:
    """The hard negative is about the same product, and another topic."""
    rows = []
    for product, topic in itertools.product(PRODUCTS, OPINIONS):
        reviews = {each: f"I bought this {product}, and {opinions[1]}." for each, opinions in OPINIONS.items()}
        answer = reviews.pop(topic)
        for question, other in zip(QUESTIONS[topic], reviews.values(), strict=True):
            rows.append((question.format(product), answer, other))
    return draws.sample(rows, len(rows))


def _tagged_sentences(draws: random.Random) -> list[str]:
    sentences = []
    for request, city, day in itertools.product(REQUESTS, CITIES, DAYS):
        first, *rest = city.split()
        tags = {first: "B-city", day: "B-day"} | dict.fromkeys(rest, "I-city")
        sentences.append("".join(f"{word}\t{tags.get(word, 'O')}\n" for word in request.format(city, day).split()))
    return draws.sample(sentences, len(sentences))


def _chats(draws: random.Random) -> Iterator[dict[str, list[dict[str, str]]]]:
    for number in draws.sample(range(100, 1000), 36):
        product = draws.choice(PRODUCTS)
        yield {
            "messages": [
                {"role": "system", "content": "You sort a shop's mail."},
                {"role": "user", "content": f"Where is my {product}? It is order {number}."},
                {"role": "assistant", "content": f"Track order {number}."},
            ]
        }
