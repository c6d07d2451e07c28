"""Short runs of the trainers, each in a process of its own: ours on any ranks, or stock on one."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from huggingface_hub import constants
from peft import LoraConfig
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from moe_integrations.huggingface import moe_trainer
from tests.huggingface.models import ROUTED, SMALL, tiny

GLOBAL_BATCH = 4
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 4,
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 0.5,
    "optim": "sgd",
    "optim_args": "momentum=0.9",
    "learning_rate": 0.2,
    "weight_decay": 0.1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 1,
    "report_to": [],
    "disable_tqdm": True,
}


def granite():
    """Its files have other names than its parameters."""
    return tiny("granitemoe", None, num_local_experts=4, **ROUTED)


def saved(folder, model=None):
    """A folder with a model and a tokenizer, whose words are the numbers of its tokens."""
    (model or granite()).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(SMALL["vocab_size"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "0", "bos_token": "1", "eos_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


def examples(count, kind):
    """Of unequal lengths, so that ranks have unequal numbers of labels, and padding."""
    random = torch.Generator().manual_seed(count)

    def tokens():
        length = int(torch.randint(2, 8, (), generator=random))
        return torch.randint(13, 48, (length,), generator=random).tolist()

    if kind == "dpo":
        keys = "prompt", "chosen", "rejected"
        return [{key: " ".join(map(str, tokens())) + " " for key in keys} for _ in range(count)]
    rows = [tokens() for _ in range(count)]
    return [{"input_ids": row} | ({"labels": row} if kind == "trainer" else {}) for row in rows]


def lora():
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts)


def arguments_for(config, folder, changes):
    """Also makes accelerate forget the last run."""
    constants.HF_HUB_DISABLE_TELEMETRY = True  # Or TRL reports each trainer.
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    rows = GLOBAL_BATCH // (dist.get_world_size() if dist.is_initialized() else 1)
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return config(str(folder), **ARGUMENTS | sizes | changes)


def build(kind, model, folder, ours=None, arguments=None, **given):
    """`ours` holds the options of `moe_trainer`. With None, it is the stock class."""
    name = model if isinstance(model, str) else model.name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # The last batch of an epoch is short, except where a loss is the mean over rows.
    counts = {"train_dataset": 16, "eval_dataset": 8} if kind == "dpo" else {}
    counts = counts or {"train_dataset": 19, "eval_dataset": 5}
    data = {key: examples(count, kind) for key, count in counts.items()}
    if kind == "trainer":
        stock, config = transformers.Trainer, transformers.TrainingArguments
        given = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)} | given
    else:
        import datasets
        import trl

        stock, config = (getattr(trl, kind.upper() + part) for part in ("Trainer", "Config"))
        data = {key: datasets.Dataset.from_list(rows) for key, rows in data.items()}
    args = arguments_for(config, folder, arguments or {})
    torch.manual_seed(0)  # For the adapters.
    trainer_class = stock if ours is None else moe_trainer(stock, **ours)
    return trainer_class(model=model, args=args, processing_class=tokenizer, **data | given)


def outcome(trainer, resume=None):
    """The saved weights, and what was logged at each step."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(final := Path(trainer.args.output_dir, "final")))
    logs = {
        f"{key} at {entry['step']}": entry[key]
        for entry in trainer.state.log_history
        for key in entry.keys() & {"loss", "grad_norm", "eval_loss"}
    }
    (file,) = final.glob("*.safetensors")
    return {"weights": {n: t.clone() for n, t in load_file(file).items()}, "logs": logs}
