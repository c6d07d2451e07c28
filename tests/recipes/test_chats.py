"""The `finetune` recipe on conversations, and with LoRA, against stock transformers and PEFT."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from moe_recipes import cli
from moe_recipes.corpus.chats import load_chats
from moe_recipes.corpus.config import TextConfig
from moe_recipes.corpus.conversations import holds_conversations
from moe_recipes.corpus.sampling import _printable, nucleus
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.train import compose_recipe
from moe_recipes.training import checkpoint
from moe_recipes.training.batches import EpochSampler
from tests.recipes.pretrained import SIZES, write
from tests.recipes.runs import CHAT_TEMPLATE, CHATS, command, moe_train, refusal, signalling

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("moe_integrations.huggingface")  # It registers the upcycled types.

RUN = ["recipe=finetune", "data.context=64", "data.batch_size=4", "trainer.epochs=1"]
RUN += ["optimizer.lr=0.02", "optimizer.warmup_steps=0", "logger=csv"]


def say(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": content} for r, content in zip(roles, contents, strict=False)]


@pytest.fixture
def tokenizer(tokenizer_folder):
    tokenizer = PretrainedTokenizer(str(tokenizer_folder))
    tokenizer.own.chat_template = CHAT_TEMPLATE
    return tokenizer


def learned(path, tokenizer, **options):
    """The text of each training example's inputs and targets."""
    data = TextConfig(**{"path": str(path), "context": 200} | options)
    assert holds_conversations(data)
    chats, *_ = load_chats(data, tokenizer)
    return [(tokenizer.decode(x.tolist()), tokenizer.decode(y[y >= 0].tolist())) for x, y in chats]


TURNS = "user: Wer\nassistant: Bär<end>\nuser: Was\nassistant: Äpfel"


@pytest.mark.parametrize(
    ("record", "inputs", "targets"),
    [
        ({"messages": say("Wer", "Bär", "Was", "Äpfel", "Danke")}, TURNS, " Bär<end> Äpfel<end>"),
        ({"prompt": "Wer", "completion": "Bär"}, "user: Wer\nassistant: Bär", " Bär<end>"),
        (
            {"prompt": say("Wer", "Bär", "Was"), "completion": say("", "Äpfel")[1:]},
            TURNS,
            " Äpfel<end>",
        ),
    ],
)
def test_only_answers_are_learned(record, inputs, targets, tokenizer, tmp_path):
    assert learned(write(tmp_path / "c.jsonl", [record] * 2), tokenizer) == [(inputs, targets)]
    windows = json.dumps([record] * 2, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "c.json").write_text(windows, "utf-16")
    assert learned(tmp_path / "c.json", tokenizer) == [(inputs, targets)]


def test_a_template_that_drops_earlier_reasoning_gives_an_example_an_answer(tokenizer, tmp_path):
    shown = "m.content if loop.last else m.content.split('|')[-1]"
    tokenizer.own.chat_template = CHAT_TEMPLATE.replace("m.content", shown)
    path = write(tmp_path / "c.jsonl", [{"messages": say("Wer", "Hm|Bär", "Was", "So|Äpfel")}] * 2)
    assert learned(path, tokenizer) == [
        (TURNS.replace("Äpfel", "So|Äpfel"), " So|Äpfel<end>"),
        ("user: Wer\nassistant: Hm|Bär", " Hm|Bär<end>"),
    ]


def test_answers_that_the_context_cuts_off_are_counted(tokenizer, tmp_path, capsys):
    chats = [say("a", "b"), say("a", "#" * 50), say("#" * 50, "b"), say("a", "b")]
    path = write(tmp_path / "c.jsonl", [{"messages": chat} for chat in chats])
    train, val, figures = load_chats(TextConfig(path=str(path), context=30), tokenizer)
    assert (len(train), len(val), len(train[1][0])) == (2, 1, 30)
    assert figures == {"answers": 4, "answers_cut": 2}
    assert re.search("2 of 4 answers, 1 of them wholly.*line 2", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": say("a")}, "has no answer"),
        ({"messages": say("a", " ")}, "has no answer"),
        ({"messages": say("a", "b")[1:]}, "has no answer"),
        ({"messages": [{"role": "bot", "content": "b"}]}, "has the role 'bot'"),
        ({"messages": say("a", 3)}, "has the content 3"),
        ({"messages": "a"}, "has \"a\" under 'messages'"),
        ({"messages": say("a", "\ud800")}, "has half of a surrogate pair"),
        ({"messages": say("refuse", "b")}, "does not fit the chat template: no"),
        ({"prompt": "a"}, "has the keys ['prompt']"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(record, message, tokenizer, tmp_path):
    check = "{% if messages[0].content == 'refuse' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.own.chat_template = check + CHAT_TEMPLATE
    with pytest.raises(ValueError, match=re.escape(f"c.jsonl', line 2, {message}")):
        learned(write(tmp_path / "c.jsonl", [CHATS[0], record]), tokenizer)


def test_a_tokenizer_needs_a_template_and_a_record_with_text_stays_text(tokenizer, tmp_path):
    tokenizer.own.chat_template = None
    with pytest.raises(ValueError, match="line 1, is a conversation.*no chat template"):
        learned(write(tmp_path / "c.jsonl", CHATS), tokenizer)
    path = write(tmp_path / "c.jsonl", [CHATS[0] | {"text": "a"}])
    assert not holds_conversations(TextConfig(path=str(path)))
    assert holds_conversations(TextConfig(path=str(path), field="messages"))


def test_an_epoch_has_each_example_once():
    sampler = EpochSampler.__new__(EpochSampler)
    sampler.examples, sampler.batch_size, sampler.seed = 10, 4, 0
    drawn = [example for step in range(5) for example in sampler.of_step(step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    for limits, steps in {"": 200, "epochs=3": 750, "epochs=3 max_steps=9": 9}.items():
        options = [f"trainer.{limit}" for limit in limits.split()]
        trainer = compose_recipe(["recipe=finetune", "model.name=m", *options]).trainer
        trainer.count_steps(250)
        assert trainer.max_steps == steps


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    for top_p, kept in {0.01: [1], 0.6: [1, 3], 0.81: [0, 1, 3], 1: [0, 1, 2, 3]}.items():
        assert nucleus(logits, top_p).isfinite().nonzero().flatten().tolist() == kept


@pytest.fixture(scope="module")
def start(tmp_path_factory, tokenizer_folder):
    folder = tmp_path_factory.mktemp("start")
    for kind, more in {"granitemoe": {"router_aux_loss_coef": 0.0}, "llama": {}}.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
        shutil.copytree(tokenizer_folder, folder / kind)
        (folder / kind / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.bfloat16().save_pretrained(folder / kind)
    write(folder / "chats.jsonl", CHATS)
    return folder


def options_for(start, kind, *more):
    return [*RUN, f"model.name={start / kind}", f"data.path={start / 'chats.jsonl'}", *more]


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def val_loss_of(model, tokenizer, within=1e-4):
    losses = []
    for question, answer in (chat["messages"] for chat in CHATS[-2:]):
        prompt = tokenizer.own.encode(f"user: {question['content']}\nassistant:")
        tokens = torch.tensor(prompt + tokenizer.own.encode(f" {answer['content']}<end>"))
        logits = model(input_ids=tokens[None]).logits[0, len(prompt) - 1 : -1].float()
        losses += [F.cross_entropy(logits, tokens[len(prompt) :], reduction="none")]
    return pytest.approx(torch.cat(losses).mean().item(), abs=within)


def test_lora_on_chats_leaves_an_adapter_for_stock_peft(start, tokenizer, tmp_path, capsys):
    options = options_for(start, "granitemoe", "model.lora.rank=2", "model.dtype=fp32")
    summary = moe_train(run := tmp_path / "run", *options, "trainer.activation_checkpointing=true")
    assert (summary["world_size"], summary["steps"], summary["answers_cut"]) == (2, 5, 0)
    base = load(start / "granitemoe")
    assert summary["initial_val_loss"] == val_loss_of(base, tokenizer)
    base.set_experts_implementation("eager")
    tuned = peft.PeftModel.from_pretrained(base, run / "model")
    assert summary["initial_val_loss"] - 0.1 > summary["val_loss"] == val_loss_of(tuned, tokenizer)
    trained = [name for name, _ in tuned.named_parameters() if "lora_B" in name]
    assert len(trained) == 2 * (4 + 2)
    assert all(tuned.get_parameter(name).any() for name in trained)

    prompt = torch.tensor([tokenizer.own.encode("user: Wer\nassistant:")])
    tokens = tuned.generate(input_ids=prompt, max_new_tokens=4, eos_token_id=0, pad_token_id=0)
    answer = tokenizer.decode(tokens[0, prompt.shape[1] :].tolist()).removesuffix("<end>")
    for source in (run, run / "model"):
        cli.main(["generate", str(source), "--chat", "Wer", "--length", "4", "--top-p", "1e-9"])
        assert capsys.readouterr().out == _printable(answer) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sharded", "layout"),
    [("granitemoe", True, "fsdp"), ("llama", False, "auto")],
)
def test_lora_resumes_from_its_adapters_alone(kind, sharded, layout, start, tokenizer, tmp_path):
    options = options_for(start, kind, "model.lora.rank=2", "model.dtype=fp32", f"layout={layout}")
    options += [f"trainer.sharded_checkpoint={sharded}", "trainer.log_every=1"]
    summary = moe_train(tmp_path / "a", *options)
    assert summary["val_loss"] == val_loss_of(load(tmp_path / "a" / "model"), tokenizer)
    command(*options, f"output_dir={tmp_path / 'b'}", signalling("SIGTERM", "group", 2))
    weights = checkpoint.read(checkpoint.locate(tmp_path / "b"), weights=True)["state_dict"]
    assert all("lora_" in name or (kind == "llama" and "router" in name) for name in weights)
    # A balance loss would differ with the passes.
    options += ["trainer.devices=1", f"trainer.accumulate_grad_batches={1 + sharded}"]
    resumed = moe_train(tmp_path / "b", *options, f"resume={tmp_path / 'b'}")
    assert resumed["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-4)
    cli.main(["generate", str(tmp_path / "b"), "--chat", "Wer", "--length", "1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "given", "saved"),
    [
        ("granitemoe", "seed=0", torch.bfloat16),
        ("granitemoe", "model.dtype=fp32", torch.float32),
        ("llama", "model.lora.rank=2", torch.bfloat16),
    ],
)
def test_a_model_is_saved_in_the_dtype_that_it_was_given(kind, given, saved, start, tmp_path):
    moe_train(tmp_path, *options_for(start, kind, given, "trainer.max_steps=1"))
    stored = load_file(tmp_path / "model" / "model.safetensors")
    assert {weight.dtype for name, weight in stored.items() if "router" not in name} == {saved}
    assert "lm_head.weight" not in stored
    assert load(tmp_path / "model", "auto").dtype == saved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.dtype=int8", "model.dtype is 'int8'"),
        ("model.lora.alpha=2", "needs model.lora.rank"),
        ("model.lora.rank=0", "model.lora.rank is 0"),
        ("model.lora.rank=2 layout=fsdp model.name=llama", "layout=fsdp cannot merge"),
        ("data.context=4", "at least 2 conversations"),
    ],
)
def test_bad_options_get_one_line(overrides, message, start):
    assert message in refusal(*options_for(start, "granitemoe", *overrides.split()), cwd=start)
