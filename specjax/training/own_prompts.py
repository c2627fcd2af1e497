"""Outlines of the prompts that a target writes for itself.

Left alone in an open user's turn, a chat model asks short questions, mostly on mathematics. An
outline steers it: fixed words say what kind of task this is, and the model writes the rest.
"""

import random
from collections.abc import Callable
from typing import NamedTuple


class Part(NamedTuple):
    """Fixed `text`, and then from `least` to `most` tokens that the model writes."""

    text: str
    least: int = 0
    most: int = 0
    stop: tuple[str, ...] = ()


Outline = tuple[Part, ...]

FREE: Outline = (Part("", 2, 256),)
_LINE_END = ("\n",)
# For each language, words with which a sentence often begins.
_LANGUAGES = {
    "German": "Die, Der, Das, Nach dem, Es ist, Wir haben, Im Jahr, Auch die, Er sagte, Bei der",
    "French": "Le, La, Les, Il est, Nous avons, Dans le, Selon la, Après avoir, Cette",
    "Spanish": "El, La, Los, En el, Según el, Después de, Hay que, Para que",
    "Italian": "Il, La, Gli, Nel, Secondo il, Dopo aver, Questo è",
    "Portuguese": "O governo, A cidade, Os, Não há, Depois de, Segundo o",
    "Dutch": "De, Het, Een, Volgens de, Er zijn",
}
_ENGLISH = "The, We, After the, Last year, She said, If you, Most, In the"
_SUBJECTS = """
    a court case, a football match, an election, a storm, a company's results, a new medicine,
    a film, a rescue, a school, a concert, a police inquiry, a war, a tennis final, a famous family,
    a hospital, a television series, a river, a king, a rock band, a space mission, a novel, a city,
    a disease, a university, an invention, a treaty, an animal, a basketball season, a religion,
    a railway, an actor, a video game, a law, a mountain, a bank, a song, a president, a food,
    a battle, a planet
"""
_NEWS_OPENINGS = """
    On Monday, A 34-year-old, Police in, The former, Officials said, Two years after, When, Fans of,
    Researchers at, The family of, LONDON -, WASHINGTON -, More than, A woman who, Manchester
"""
_REFERENCE_OPENINGS = "The, In 19, In 18, In 20, Founded in, Born in, During the, Since, A"
_QUESTION_WORDS = "Who, When, Where, What, Which, How many, Why, What is the, Who was, When did"
_REQUESTS = """
    Write a, Compose a, Draft a, Describe, Explain, Compare, List, Suggest, Imagine you are, Act as,
    Pretend to be, Rewrite this, Edit the following, Extract the, Classify the following, Discuss,
    How can I, Give me, Tell me about, Please, Can you, I am, Here is a puzzle., Evaluate
"""
_CODE = """
    Write a Python function that, Write a program in C++ to, Implement a, Write a SQL query that,
    Write a JavaScript function to, Find the bug in this code., Write a Java class for,
    Write a shell script that, Given a list of, Write an HTML page that
"""
_SUMS = """
    A shop, A farmer has, Maria has, Tom bought, There are 1, There are 2, A train, If a, Every day,
    A school has, Solve for x:, What is the probability, A recipe, Sam earns $, Find the
"""


def _pick(chance: random.Random, listed: str) -> str:
    return " ".join(chance.choice(listed.split(",")).split())


def _beginning_with(listed: str, least: int, most: int) -> Callable[[random.Random], Outline]:
    return lambda chance: (Part(_pick(chance, listed), least, most),)


def _question(chance: random.Random) -> Outline:
    subject = _pick(chance, _SUBJECTS)
    lead = chance.choice(["", "", f"A quiz question on {subject}. "])
    return (Part(lead + _pick(chance, _QUESTION_WORDS), 3, 24, ("?", "\n")),)


def _translation(chance: random.Random) -> Outline:
    source = chance.choice(list(_LANGUAGES))
    target = "English"
    opening = _pick(chance, _LANGUAGES[source])
    if chance.random() < 0.25:
        source, target = target, source
        opening = _pick(chance, _ENGLISH)
    task = chance.choice(
        [
            f"Translate this {source} text into {target}.\n\n",
            f"Translate from {source} to {target}: ",
            f"Give the {target} for this {source} sentence: ",
            f"Please put this into {target}.\n{source}: ",
        ]
    )
    return (Part(task + opening, 12, 64, _LINE_END),)


def _article(chance: random.Random, lead: str) -> Part:
    """Of some hundreds of tokens, since answers that quote a long context are slow to learn."""
    is_news = chance.random() < 0.5
    kind = "A news report" if is_news else "An encyclopedia's article"
    opening = _pick(chance, _NEWS_OPENINGS if is_news else _REFERENCE_OPENINGS)
    length = chance.randint(120, 480)
    return Part(f"{lead}{kind} on {_pick(chance, _SUBJECTS)}:\n\n{opening}", length, length + 32)


def _summary(chance: random.Random) -> Outline:
    task = chance.choice(
        [
            "Summarize the text.",
            "Give a short summary of this.",
            "What are the main points of this article?",
            "Sum this up in a few sentences.",
        ]
    )
    if chance.random() < 0.5:
        return (_article(chance, f"{task}\n\n"),)
    return _article(chance, ""), Part(f"\n\n{task}")


def _retrieval(chance: random.Random) -> Outline:
    lead = chance.choice(["", "Answer from this passage.\n\n", "Context:\n"])
    asking = chance.choice(["\n\nQuestion: ", "\n\nUsing the text above, answer this. ", "\n\n"])
    question = Part(asking + _pick(chance, _QUESTION_WORDS), 3, 24, ("?", "\n"))
    return _article(chance, lead), question


# Each kind of task, with its weight. Those with articles are few, since they are long.
_TASKS: list[tuple[Callable[[random.Random], Outline], int]] = [
    (lambda chance: FREE, 2),
    (_beginning_with(_REQUESTS, 8, 96), 4),
    (_beginning_with(_CODE, 6, 96), 2),
    (_beginning_with(_SUMS, 20, 96), 2),
    (_question, 3),
    (_translation, 4),
    (_summary, 2),
    (_retrieval, 2),
]


def draw_outline(seed: int) -> Outline:
    chance = random.Random(seed)
    makers, weights = zip(*_TASKS, strict=True)
    return chance.choices(makers, weights)[0](chance)
