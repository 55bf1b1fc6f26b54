import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import kvkeep
from tests.support.models import REAL_MODEL, assert_as_cold, counting, generate

pytestmark = pytest.mark.slow

FACTS = " ".join(f"Shelf {shelf} holds {shelf * 7} jars." for shelf in range(1, 25))


def test_a_new_question_after_a_restart_is_as_cold(disk):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    first, second = (
        tokenizer(f"{FACTS} {tail}", return_tensors="pt").input_ids for tail in ("In all,", "Shelf 9 holds")
    )
    with kvkeep.attach(model, disk=disk):
        generate(model, first)
    with kvkeep.attach(model, disk=disk) as kept:
        out = generate(model, second, new=8)
    assert kept.last.tier == "disk"
    assert out.prefilled <= 16 + 5
    assert_as_cold(out, generate(model, second, new=8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_in_16_bits_does_not_fail_the_probe(dtype):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype)
    with kvkeep.attach(model, disk="off") as kept:
        generate(
            model, torch.tensor([[0, 5, 6], [7, 8, 9]]), new=1, attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]])
        )
    assert kept.last.reason is None


def test_a_chat_through_a_pipeline_reuses_the_prompt_and_the_reply():
    chat = pipeline("text-generation", REAL_MODEL, dtype=torch.float32, device="cpu")
    options = {"max_new_tokens": 24, "do_sample": False}
    with kvkeep.attach(chat.model, disk="off") as kept:
        messages = chat([{"role": "user", "content": f"{FACTS} What is on the shelves?"}], **options)[0][
            "generated_text"
        ]
        old = kept.last.prompt_tokens + len(chat.tokenizer(messages[-1]["content"]).input_ids)
        messages.append({"role": "user", "content": "And on shelf 3?"})
        with counting(chat.model) as passes:
            answer = chat(messages, **options)
    assert kept.last.prompt_tokens - passes[0] >= old - 16
    assert answer == chat(messages, **options)
