"""Healthy runs of pretrained models, each against float32. Real weights amplify rounding as random ones do not."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers as hf

from benchmarks.faults.programs import Program
from probe import compare_dumps

# Each with its class, and the modules that LoRA adapts.
MODELS = {
    "distilbert/distilgpt2": (hf.AutoModelForCausalLM, ["c_attn"]),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, ["q_proj", "v_proj"]),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, ["q", "v"]),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (hf.AutoModelForSequenceClassification, ["query", "value"]),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (hf.AutoModelForSequenceClassification, ["q_lin"]),
}
SENTENCES = [
    "The river froze early that year.",
    "She fixed the pump with some wire.",
    "Nobody had read the last report.",
    "A late train made him miss dinner.",
    "The bread was good but too salty.",
    "They painted the old barn green.",
    "Rain fell on the market all day.",
    "His second novel was rather dull.",
    "We counted nine boats at the pier.",
    "The lesson ended before the bell.",
]


def load(name, precision):
    model = MODELS[name][0].from_pretrained(name, dtype=torch.float32).eval()
    for parameter in model.parameters() if precision == "bfloat16" else ():
        parameter.data = parameter.data.bfloat16()
    return model, hf.AutoTokenizer.from_pretrained(name)


def autocast(precision):
    dtype = {"float16 autocast": torch.float16, "bfloat16 autocast": torch.bfloat16}.get(precision)
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def train(name, precision, *, lora):
    model, tokenizer = load(name, precision)
    torch.manual_seed(0)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=MODELS[name][1])).eval()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4 if lora else 1e-5)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=precision == "float16 autocast")
    yield
    for number, sentence in enumerate(SENTENCES):
        tokens = tokenizer(sentence, return_tensors="pt").input_ids
        is_classifier = MODELS[name][0] is hf.AutoModelForSequenceClassification
        label = torch.tensor([number % 2], dtype=torch.float32 if model.config.num_labels == 1 else torch.int64)
        with autocast(precision):
            loss = model(input_ids=tokens, labels=label if is_classifier else tokens).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def generate(name, precision, *, sampled):
    model, tokenizer = load(name, precision)
    prompt = tokenizer(SENTENCES[0], return_tensors="pt")
    options = {"top_k": 50, "top_p": 0.9} if sampled else {}
    torch.manual_seed(0)
    yield
    with autocast(precision):
        model.generate(**prompt, max_new_tokens=8, do_sample=sampled, pad_token_id=0, **options)


def jobs_of(name):
    """Each with the precisions that are tried. Plain bfloat16 training is no healthy run: its updates round away."""
    yield "training", functools.partial(train, name, lora=False), ("bfloat16 autocast", "float16 autocast")
    yield "LoRA", functools.partial(train, name, lora=True), ("bfloat16",)
    if MODELS[name][0] is not hf.AutoModelForSequenceClassification:
        for job, sampled in (("greedy", False), ("sampled", True)):
            yield job, functools.partial(generate, name, sampled=sampled), ("bfloat16", "float16 autocast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--dumps", type=Path, help="a folder in which dumps are kept, and found again")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    alarms = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in MODELS if options.only in name):
            for job, run, precisions in jobs_of(name):
                paths = {p: Path(options.dumps or scratch, name, job, p) for p in ("float32", *precisions)}
                for precision, path in paths.items():
                    if not path.exists():
                        Program(run, ()).record(precision, path)
                for precision in precisions:
                    result = compare_dumps(paths[precision], paths["float32"])
                    alarms.append(result.verdict != "agrees")
                    print(f"{name}, {job}, {precision}:", repr(result) if alarms[-1] else "quiet", flush=True)
    print(f"{sum(alarms)} false alarms on {len(alarms)} healthy pairs")
    return any(alarms)


if __name__ == "__main__":
    sys.exit(main())
