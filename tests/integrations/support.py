"""Tiny Hugging Face models, and texts whose words tell of their class."""

import peft
import torch
import transformers as hf

CLASSES, WORDS = 3, 40
BERT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def bert(kind=hf.BertForSequenceClassification):
    torch.manual_seed(0)
    return kind(hf.BertConfig(vocab_size=WORDS, num_labels=CLASSES, initializer_range=0.3, **BERT))


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=WORDS, num_labels=CLASSES, **tokens, **sizes)
    return hf.GPT2ForSequenceClassification(config)


def with_lora(model):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, fan_in_fan_out=hasattr(model, "score"))
    return peft.get_peft_model(model, config)


MODELS = {
    "bert": bert,
    "gpt2": gpt2,
    "bert with LoRA": lambda: with_lora(bert()),
    "gpt2 with LoRA": lambda: with_lora(gpt2()),
}


def texts(sizes=(450, 45, 17), seed=0, length=10):
    """Padded rows. Most of a row's words are among its class's three."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]

    def draw(*bounds, width=length):
        return torch.randint(*bounds, (len(labels), width), generator=generator)

    ids = (3 * labels[:, None] + draw(1, 4)).where(draw(10) < 9, draw(1, WORDS))
    mask = (torch.arange(length) < draw(length // 2, length + 1, width=1)).long()
    return torch.utils.data.StackDataset(input_ids=ids * mask, attention_mask=mask, labels=labels)


def inputs_of(rows):
    return {name: part for name, part in rows.datasets.items() if name != "labels"}


def balanced_accuracy(model):
    rows = texts([100] * CLASSES, seed=9)
    with torch.no_grad():
        predicted = model.eval()(**inputs_of(rows)).logits.argmax(1)
    return (predicted == rows.datasets["labels"]).float().mean().item()


def arguments(folder, **options):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    usual = {"max_steps": 40, "per_device_train_batch_size": 32, "learning_rate": 1e-4}
    usual |= {"per_device_eval_batch_size": 64, "label_names": ["labels"]}
    return hf.TrainingArguments(str(folder), **quiet | usual | options)
