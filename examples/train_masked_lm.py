"""Trains a small masked-language model beside eager: `python examples/train_masked_lm.py`.

Only the masked positions reach the output layer, and each batch has another number of them.
The whole step is one program. The first step has its own, since it makes the optimiser's state.
"""

import copy

import torch
from torch import nn
from transformers import BertConfig, BertModel

import refimpl

VOCABULARY, MASK, IGNORED = 100, 1, -100


class MaskedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        config = BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            # Dropout works too, but its random numbers wouldn't be eager's.
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.encoder = BertModel(config, add_pooling_layer=False)
        self.head = nn.Linear(config.hidden_size, VOCABULARY)

    def forward(self, tokens, labels):
        hidden = self.encoder(tokens).last_hidden_state
        logits = self.head(hidden[labels != IGNORED])
        return nn.functional.cross_entropy(logits, labels[labels != IGNORED])


def batch():
    """Runs of consecutive tokens, with about a fifth of them hidden."""
    text = torch.randint(2, 8, (8, 1)) + torch.arange(16)
    hidden = torch.rand(text.shape) < 0.2
    return text.masked_fill(hidden, MASK), text.masked_fill(~hidden, IGNORED)


def step_of(model):
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 40)

    def step(tokens, labels):
        loss = model(tokens, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        return loss.item()

    return step


def main():
    torch.manual_seed(0)
    model = MaskedLanguageModel()
    fast, eager = refimpl.compile(step_of(copy.deepcopy(model))), step_of(model)
    for tokens, labels in (batch() for _ in range(20)):
        loss, eager_loss = fast(tokens, labels), eager(tokens, labels)
        print(f"{(labels != IGNORED).sum():2} masked: loss {loss:.5f}, eager {eager_loss:.5f}")
        torch.testing.assert_close(loss, eager_loss, rtol=0, atol=1e-3)
    print(f"eager's losses, with {fast.compilations} compilations")


if __name__ == "__main__":
    main()
