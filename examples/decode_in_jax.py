"""A whole decoding loop as one JAX function. Its tokens and key-value cache grow at each step."""

import jax
import torch
import torch.nn.functional as F
from torch import nn

import refimpl

VOCABULARY, WIDTH, HEADS, END, LONGEST = 24, 32, 4, 2, 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, past):
        q, k, v = self.project(self.norm(x)).unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        return x + self.mix(attended.transpose(0, 1).flatten(1)), (k, v)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def step(self, tokens, cache):
        """Reads the tokens that the cache lacks, and adds the likeliest next one."""
        seen = 0 if cache[0] is None else cache[0][0].shape[1]
        x = self.words(tokens[seen:]) + self.places(torch.arange(seen, tokens.shape[0]))
        longer = []
        for layer, past in zip(self.layers, cache, strict=True):
            x, present = layer(x, past)
            longer.append(present)
        return torch.cat([tokens, self.head(x[-1:]).argmax(1)]), longer

    def goes_on(self, tokens, cache):
        return (tokens[-1] != END) & (tokens.shape[0] < LONGEST)

    def forward(self, prompt, loop=torch.while_loop):
        return loop(self.goes_on, self.step, self.step(prompt, [None] * len(self.layers)))[0]


def python_loop(goes_on, step, carry):
    """Eager's own `torch.while_loop` refuses a carry that changes shape."""
    while goes_on(*carry):
        carry = step(*carry)
    return carry


def main():
    torch.manual_seed(0)
    model, prompts = Decoder().eval(), torch.randint(1, VOCABULARY, (6, 4))
    net = refimpl.to_jax(model, (prompts[0],), bounds={"while_loop": LONGEST})
    decode = jax.jit(net.apply)

    lengths = []
    for prompt in prompts:
        padded, effects = decode(net.params, net.buffers, prompt.numpy())
        effects.check()
        tokens = padded.unpad().tolist()
        assert tokens == model(prompt, python_loop).tolist()
        print(tokens)
        lengths.append(len(tokens))
    print("These are eager's tokens, from one compilation.")
    return lengths


if __name__ == "__main__":
    main()
