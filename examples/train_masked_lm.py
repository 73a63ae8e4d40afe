"""Trains a small masked-language model beside eager: `python examples/train_masked_lm.py`.

Only the masked positions reach the output layer, and each batch has another number of them.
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
            num_hidden_layers=2,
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


def train(model, batches):
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for tokens, labels in batches:
        loss = model(tokens, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    torch.manual_seed(0)
    model = MaskedLanguageModel()
    fast = refimpl.compile(copy.deepcopy(model))
    batches = [batch() for _ in range(20)]
    losses, expected = train(fast, batches), train(model, batches)
    for (_, labels), loss, eager_loss in zip(batches, losses, expected, strict=True):
        print(f"{(labels != IGNORED).sum():2} masked: loss {loss:.5f}, eager {eager_loss:.5f}")
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3)
    print(f"eager's losses, with {fast.compilations} compilation")


if __name__ == "__main__":
    main()
