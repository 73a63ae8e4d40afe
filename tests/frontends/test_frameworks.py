"""Frameworks take a stand-in as they would the model: the same results, and the same files."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl

# Importing these libraries takes seconds, so each test imports its own.
pytestmark = pytest.mark.filterwarnings("error:.*refimpl.compile")
sweep = pytest.mark.sweep

WORDS = ["[PAD]", "[UNK]", "[EOS]", *"a the cat dog bird sat ran flew on over mat hill and".split()]  # noqa: SIM905
TEXTS = [
    "the cat sat",
    "a dog ran over the hill",
    "the bird flew",
    "a cat and a dog sat on the mat",
    "the dog sat on a cat",
    "a bird and a cat ran",
    "the mat flew over the hill and the dog",
    "a hill sat",
]


def tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[EOS]"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


def bert(kind="BertForSequenceClassification"):
    import transformers

    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return getattr(transformers, kind)(config)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SIZES, bos_token_id=None, eos_token_id=2, initializer_range=0.3)
    return LlamaForCausalLM(config)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


def assert_same_files(found: Path, expected: Path):
    from safetensors.torch import load_file

    names = [{x.relative_to(at) for x in at.rglob("*") if x.is_file()} for at in (found, expected)]
    assert names[0] == names[1] != set()
    for name in names[0]:
        ours, theirs = found / name, expected / name
        if name.suffix == ".safetensors":
            assert_close(load_file(ours), load_file(theirs))
        elif name.suffix in (".json", ".md") and name.stem != "trainer_state":
            assert ours.read_text() == theirs.read_text(), name


def train(model, folder, resume=None, **options):
    """The losses of four steps and of an evaluation, on batches of several lengths."""
    import transformers

    encode = tokenizer()
    rows = [{**encode(text), "unused": text} for text in TEXTS]
    if model.can_generate():
        collate = transformers.DataCollatorForLanguageModeling(encode, mlm=False)
    else:
        rows = [row | {"label": i % 2} for i, row in enumerate(rows)]
        collate = transformers.DataCollatorWithPadding(encode)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=4,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, collate, rows, rows, processing_class=encode)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate()["eval_loss"])
    trainer.save_model()
    return torch.tensor(losses)


@sweep
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (bert, {}),
        (llama, {"gradient_accumulation_steps": 2}),
        (llama, {"gradient_checkpointing": True}),
    ],
)
def test_trainer(build, options, tmp_path):
    model = build()
    fast = refimpl.compile(copy.deepcopy(model))
    assert_close(train(fast, tmp_path / "a", **options), train(model, tmp_path / "b", **options))
    assert_same_files(tmp_path / "a", tmp_path / "b")
    config = json.loads((tmp_path / "a/config.json").read_text())
    assert config["architectures"] == [type(model).__name__]
    assert 0 < fast.compilations <= 4


@sweep
def test_trainer_resumes_from_a_checkpoint(tmp_path):
    expected = train(bert(), tmp_path / "a")
    fast = refimpl.compile(bert())
    assert_close(train(fast, tmp_path / "b", str(tmp_path / "a/checkpoint-2")), expected)


@sweep
@pytest.mark.parametrize("is_outermost", [True, False])
def test_trainer_with_a_lora_adapter(is_outermost, tmp_path):
    base = llama()
    fast = refimpl.compile(with_lora(copy.deepcopy(base)) if is_outermost else copy.deepcopy(base))
    ours, model = fast if is_outermost else with_lora(fast), with_lora(base)
    assert_close(train(ours, tmp_path / "a"), train(model, tmp_path / "b"))
    assert_same_files(tmp_path / "a", tmp_path / "b")
    assert 0 < fast.compilations <= 4
    ids = torch.tensor([[3, 5, 8]])
    with ours.disable_adapter(), model.disable_adapter():
        assert_close(ours(ids).logits, model(ids).logits)
    assert_close(ours.merge_and_unload()(ids).logits, model.merge_and_unload()(ids).logits)


@sweep
def test_accelerate_wraps_and_unwraps_the_forward_of_the_stand_in_alone():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    plain, twin, fast = model(x), copy.deepcopy(model), refimpl.compile(model)
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        assert accelerator.prepare(fast) is fast
        assert_close(fast(x), accelerator.prepare(twin)(x))
        assert torch.equal(model(x), plain)
        assert_close(accelerator.unwrap_model(fast, keep_fp32_wrapper=False)(x), plain)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert fast.compilations == 2


@pytest.mark.parametrize(
    "build",
    [llama, pytest.param(t5, marks=sweep), pytest.param(lambda: with_lora(llama()), marks=sweep)],
)
def test_generate_reaches_the_compiled_forward(build):
    model = build().eval()
    fast = refimpl.compile(model)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True}
    found, expected = (
        each.generate(input_ids=torch.tensor([[3, 5, 8]]), return_dict_in_generate=True, **options)
        for each in (fast, model)
    )
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert 0 < fast.compilations <= 4


@sweep
def test_an_adapter_around_a_stand_in_generates_with_it():
    base, ids = llama().eval(), torch.tensor([[3, 5, 8]])
    fast = refimpl.compile(copy.deepcopy(base))
    found, expected = (with_lora(x).generate(input_ids=ids, max_new_tokens=4) for x in (fast, base))
    assert torch.equal(found, expected) and fast.compilations > 0


def test_save_pretrained_writes_the_same_files(tmp_path):
    model = llama()
    fast = refimpl.compile(copy.deepcopy(model))
    fast.save_pretrained(tmp_path / "a")
    model.save_pretrained(tmp_path / "b")
    assert_same_files(tmp_path / "a", tmp_path / "b")
    loaded = fast.from_pretrained(tmp_path / "a")
    assert type(loaded) is type(model)
    assert_close(loaded.state_dict(), model.state_dict())


@sweep
def test_a_classification_pipeline(tmp_path):
    from transformers import pipeline

    model = bert().eval()
    fast = refimpl.compile(copy.deepcopy(model))
    ours, theirs = (
        pipeline("text-classification", x, tokenizer=tokenizer(), device="cpu")
        for x in (fast, model)
    )
    for found, expected in zip(ours(TEXTS), theirs(TEXTS), strict=True):
        assert found["label"] == expected["label"]
        assert_close(torch.tensor(found["score"]), torch.tensor(expected["score"]))
    assert 0 < fast.compilations <= 2
    ours.save_pretrained(tmp_path / "a")
    theirs.save_pretrained(tmp_path / "b")
    assert_same_files(tmp_path / "a", tmp_path / "b")


@sweep
def test_a_generation_pipeline():
    from transformers import pipeline

    model = llama().eval()
    fast = refimpl.compile(model)
    found, expected = (
        pipeline("text-generation", x, tokenizer=tokenizer(padding_side="left"), device="cpu")(
            TEXTS, batch_size=2, max_new_tokens=5, do_sample=False
        )
        for x in (fast, model)
    )
    assert found == expected
    assert 0 < fast.compilations <= 7


def sentence_encoder(folder):
    from sentence_transformers import SentenceTransformer

    bert("BertModel").save_pretrained(folder)
    tokenizer(model_max_length=32).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@sweep
@pytest.mark.parametrize("is_outermost", [True, False])
def test_sentence_transformers(is_outermost, tmp_path):
    model = sentence_encoder(tmp_path / "start")
    ours = copy.deepcopy(model)
    if is_outermost:
        ours = fast = refimpl.compile(ours)
    else:
        ours[0].model = fast = refimpl.compile(ours[0].model)
    assert_close(ours.encode(TEXTS, batch_size=2), model.encode(TEXTS, batch_size=2))
    assert 0 < fast.compilations <= 3
    ours.save(str(tmp_path / "a"))
    model.save(str(tmp_path / "b"))
    assert_same_files(tmp_path / "a", tmp_path / "b")


@sweep
def test_a_published_sentence_encoder():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = refimpl.compile(model)
    assert_close(fast.encode(TEXTS, batch_size=2), model.encode(TEXTS, batch_size=2))
    assert 0 < fast.compilations <= 3


def lightning_module(reads_epoch):
    import lightning
    import torchmetrics

    class Regressor(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.example_input_array = torch.ones(4, 4)
            self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
            self.error, self.seen = torchmetrics.MeanAbsoluteError(), []

        def forward(self, x):
            y = self.layers(x[x[:, 0] > -1])
            return y / (1 + self.current_epoch) if reads_epoch else y

        def training_step(self, batch, index):
            y = self(batch)
            loss = (y - 1).square().mean()
            self.error(y, torch.ones_like(y))
            self.seen.append(loss.detach())
            self.log("loss", loss, on_epoch=True)
            self.log("error", self.error, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.log("mean", self.forward(batch).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regressor()


def fit(model, folder):
    import lightning

    rows = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    batches = torch.utils.data.DataLoader(rows, 4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=6,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    trainer.fit(model, batches, batches)
    (path,) = folder.rglob("*.ckpt")
    return dict(trainer.callback_metrics), torch.load(path)


@sweep
@pytest.mark.parametrize(("reads_epoch", "most"), [(False, 3), (True, 7)])
def test_lightning(reads_epoch, most, tmp_path):
    """The summary, training and validation have a program each. An epoch varies from its third."""
    model = lightning_module(reads_epoch)
    fast = refimpl.compile(copy.deepcopy(model))
    (metrics, saved), (their_metrics, their_saved) = (
        fit(fast, tmp_path / "a"),
        fit(model, tmp_path / "b"),
    )
    assert_close((metrics, fast.seen), (their_metrics, model.seen))
    assert_close(saved["state_dict"], their_saved["state_dict"])
    assert saved.keys() == their_saved.keys()
    assert saved["hyper_parameters"] == their_saved["hyper_parameters"]
    assert 0 < fast.compilations <= most
