"""A Hugging Face Trainer on a `datasets` dataset, knowing nothing of autotune."""

import argparse
import time

import datasets
import transformers
from transformers.trainer_utils import get_last_checkpoint


def fetch(rows: dict[str, list[int]]) -> dict[str, list]:
    time.sleep(0.005 * len(rows["id"]))  # stands in for remote storage
    tokens = [[(row + place) % 100 for place in range(16)] for row in rows["id"]]
    return {"input_ids": tokens, "labels": [row % 2 for row in rows["id"]]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="output")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    tiny = transformers.BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    model = transformers.BertForSequenceClassification(tiny)
    model.register_forward_hook(lambda *_: time.sleep(0.01))  # stands in for a GPU's work
    options = transformers.TrainingArguments(
        arguments.out,
        per_device_train_batch_size=16,
        num_train_epochs=arguments.epochs,
        save_steps=50,
        save_total_limit=1,
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_dict({"id": range(2400)}).with_transform(fetch)
    trainer = transformers.Trainer(model, options, train_dataset=rows)
    last, done = get_last_checkpoint(arguments.out) if arguments.resume else None, 0
    if last:
        done = transformers.TrainerState.load_from_json(f"{last}/trainer_state.json").epoch
        print(f"Resumed after epoch {done:g}")
    result = trainer.train(resume_from_checkpoint=last)
    trainer.save_model()
    print(f"{(arguments.epochs - done) * len(rows) / result.metrics['train_runtime']:.0f} samples/s")
