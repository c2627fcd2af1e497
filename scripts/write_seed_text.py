"""Writes the text from which the default drafter learns the commonest phrases of answers.

    python scripts/write_seed_text.py specjax/drafters/recycle/seed_text.jsonl

The model invents each question by continuing an empty user's turn, as in Magpie (Xu et al. 2024,
arXiv 2406.08464), and then answers it. Only the answers are kept, one JSON string on each line.
"""

import argparse
import json
import re
from pathlib import Path

import specjax

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
USER_TURN = "<|im_start|>user\n"
# A short system message, since the template's own would make the model describe itself.
SYSTEM = {"role": "system", "content": "Answer."}


def without_names(answers: list[str]) -> list[str]:
    """Drops the sentences with names or addresses, which the model makes up and no user needs.

    A name is a capitalised word that the answers never have in lower case.
    """
    words = set(re.findall(r"\b[a-z]+\b", " ".join(answers)))

    def is_plain(sentence: str) -> bool:
        capitalised = re.findall(r"\b[A-Z][a-z]+\b", sentence)
        has_address = re.search(r"://|www\.|\w@\w|/\w+/", sentence)
        return not has_address and all(word.lower() in words for word in capitalised)

    sentences = (re.split(r"(?<=[a-z][.!?])(?= )|(?<=\n)", answer) for answer in answers)
    kept = ("".join(filter(is_plain, each)).strip() for each in sentences)
    return [answer for answer in kept if answer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--questions", type=int, default=640)
    arguments = parser.parse_args()

    engine = specjax.Engine(MODEL, quantize="int8", drafter=None, max_num_seqs=64)
    turns = [USER_TURN] * arguments.questions
    invented = engine.generate(turns, chat=False, temperature=1, max_new_tokens=48, seed=0)
    questions = dict.fromkeys(each.text for each in invented if each.finish_reason == "stop")
    chats = [[SYSTEM, {"role": "user", "content": question}] for question in questions]
    answers = engine.generate(chats, temperature=0.6, max_new_tokens=200, seed=0)
    texts = without_names([answer.text for answer in answers])
    arguments.output.write_text("".join(json.dumps(text) + "\n" for text in texts), "utf-8")


if __name__ == "__main__":
    main()
