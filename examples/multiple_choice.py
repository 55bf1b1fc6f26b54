"""Score 200 answers behind one 2,000-token few-shot prompt: without kvkeep, with it, and with a cache reused by hand.

With kvkeep, the scoring code is the same as without. The three take turns, so that they share the machine's noise.
"""

import argparse
import copy
import inspect
import random
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, logging

import kvkeep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, QUESTIONS, CHOICES = 2000, 50, 4
SHAPES = ["circle", "square", "star", "triangle"]
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "pink", "brown"]


def score(model, prompt, ids, answer_tokens):
    """The log-probability of the last tokens of `ids`. The logits of all the others are not needed, so it says so."""
    logits = model(torch.cat([prompt, ids], 1), logits_to_keep=answer_tokens + 1).logits
    return log_probability(logits, ids[0, -answer_tokens:])


class ByHand:
    """What kvkeep spares you: keep the prompt's cache, and cut it back after each answer."""

    def __init__(self):
        self.cache = None

    def score(self, model, prompt, ids, answer_tokens):
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        if self.cache is None:
            self.cache = DynamicCache(config=model.config)
            model(prompt, logits_to_keep=1, **{name: self.cache})
        logits = model(ids, logits_to_keep=answer_tokens + 1, **{name: self.cache}).logits
        self.cache.crop(-ids.shape[1])
        return log_probability(logits, ids[0, -answer_tokens:])


def log_probability(logits, answer):
    return logits[0, :-1].log_softmax(-1).gather(1, answer[:, None]).sum().item()


def make_questions():
    """Questions without end, each with its choices. The first choice is right."""
    rng = random.Random(0)
    while True:
        (shape, other), colours = rng.sample(SHAPES, 2), rng.sample(COLOURS, CHOICES)
        facts = rng.sample([f"a {colours[0]} {shape}", f"a {colours[1]} {other}"], 2)
        yield f"\nQ: Of {' and '.join(facts)}, what colour is the {shape}?\nA:", [f" {colour}" for colour in colours]


def make_task(tokenizer):
    """The few-shot prompt, and for each choice of each question its tokens and how many of them are the answer."""
    questions, shots, scorings = make_questions(), [], []
    while len(shots) < PROMPT_TOKENS:
        question, choices = next(questions)
        shots += tokenizer.encode(question + choices[0])
    for _ in range(QUESTIONS):
        question, choices = next(questions)
        for answer in map(tokenizer.encode, choices):
            scorings.append((torch.tensor([tokenizer.encode(question) + answer]), len(answer)))
    return torch.tensor([shots[-PROMPT_TOKENS:]]), scorings


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=100, help="without kvkeep, time only every nth answer, and scale")
    every = parser.parse_args().every
    logging.disable_progress_bar()
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    attached = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})  # The weights are shared.
    prompt, scorings = make_task(AutoTokenizer.from_pretrained(MODEL))
    plain(prompt[:, :256], logits_to_keep=1)  # So that none of the three pays for the first touch of the weights.

    ways = {"without kvkeep": (score, plain), "with kvkeep": (score, attached), "by hand": (ByHand().score, plain)}
    scores, seconds = {name: {} for name in ways}, dict.fromkeys(ways, 0.0)
    with kvkeep.attach(attached, disk="off"):
        for index, scoring in enumerate(scorings):
            for name in list(ways)[bool(index % every) :]:
                (function, model), start = ways[name], time.perf_counter()
                scores[name][index] = function(model, prompt, *scoring)
                seconds[name] += time.perf_counter() - start
    seconds["without kvkeep"] *= len(scorings) / len(scores["without kvkeep"])

    ours = scores["with kvkeep"]
    right = (torch.tensor(list(ours.values())).view(QUESTIONS, CHOICES).argmax(1) == 0).sum()
    print(f"{len(scorings)} scorings behind {PROMPT_TOKENS:,} tokens; {right} of {QUESTIONS} answers are right")
    for name in ways:
        gap = max(abs(value - ours[index]) for index, value in scores[name].items())
        print(f"  {name:15} {seconds[name]:6.1f} s   {len(scores[name]):3} timed, scores within {gap:.0e} of kvkeep's")
    without, with_kvkeep, by_hand = seconds.values()
    print(f"kvkeep is {without / with_kvkeep:.1f} times as fast as none")
    print(f"and takes {with_kvkeep / by_hand:.2f} times as long as the cache by hand")


if __name__ == "__main__":
    main()
