"""Backward passes that are written by hand: `autograd.Function`s, hooks and custom ops."""

import jax
import pytest
import torch
from torch import Tensor, nn
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable

import refimpl
from tests.harness import SEEDS, assert_trains_like_eager, load_program, to_jax_args
from tests.tracing.autograd.checks import Net, call, cases, compiled, in_jax, saved_and_loaded


def function_of(forward, backward, name="Handwritten"):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (Function,), methods).apply


def saving(forward):
    """Saves the arguments, and then the result."""

    def run(ctx, *args):
        result = forward(*args)
        ctx.save_for_backward(*args, result)
        return result

    return run


def scaled(ctx, x, factor):
    ctx.factor = factor
    return x.view_as(x)


def with_index(ctx, x):
    values, index = x.max(1)
    ctx.mark_non_differentiable(marks := values * 2)
    ctx.save_for_backward(index)
    return values, index, marks, x.sum(1), "text"


def to_index(ctx, of_values, of_index, of_marks, of_sums, of_text):
    assert of_text is None
    return nn.functional.one_hot(*ctx.saved_tensors, 4) * (of_values + of_marks - of_sums)[:, None]


def clipped_in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.clamp_(-0.5, 0.5)


def where_positive(ctx, gradient):
    is_positive, result = ctx.saved_tensors[0] > 0, torch.zeros_like(gradient)
    result[is_positive] = gradient[is_positive].cumsum(0)
    return result


def of_linear(ctx, gradient):
    x, weight, _, _ = ctx.saved_tensors
    of_x = gradient @ weight if ctx.needs_input_grad[0] else None
    return of_x, 2 * gradient.T @ x, gradient


def by_autograd(ctx, gradient):
    x = ctx.saved_tensors[0].detach().requires_grad_()
    with torch.enable_grad():
        return grad(x.sigmoid(), x, gradient)


reverse = function_of(scaled, lambda ctx, gradient: (-ctx.factor * gradient, None))
rounded = function_of(
    saving(torch.round), lambda ctx, g: g.masked_fill_(ctx.saved_tensors[0] > 1, 0)
)
exp = function_of(saving(torch.exp), lambda ctx, gradient: gradient * ctx.saved_tensors[1])
linear = function_of(saving(lambda x, w, b: x @ w.sign().T + b), of_linear)


class Cubed(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, power=3):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@torch.library.custom_op("tests::shrunk", mutates_args=())
def shrunk(x: Tensor, by: float = 0.5) -> Tensor:
    return x * by


shrunk.register_fake(lambda x, by=0.5: torch.empty_like(x))
shrunk.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0] * ctx.by, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(output),
        setattr(ctx, "by", inputs[1]),
    ),
)
refimpl.transcribes(torch.ops.tests.shrunk.default)(lambda x, by=0.5: x * by)


def hooked(module, hook=None, pre_hook=None):
    if hook:
        module.register_full_backward_hook(hook)
    if pre_hook:
        module.register_full_backward_pre_hook(pre_hook)
    return module


doubling = hooked(nn.Tanh(), lambda module, inputs, outputs: (inputs[0] * 2,))
passing = hooked(nn.ReLU(), lambda module, inputs, outputs: outputs, lambda _, found: (-found[0],))


class Models:
    def gradient_reversal(m, x, keep):
        return m.b(reverse(m.a(x[keep]), 0.5))

    def factor_that_is_a_size(m, x, keep):
        return reverse(v := m.a(x[keep]), v.shape[0])

    def straight_through(m, x, keep):
        return m.b(rounded(m.a(x[keep]) * 3))

    def weights_as_inputs(m, x, keep):
        return linear(x[keep], m.a.weight, m.a.bias).tanh()

    def several_outputs(m, x, keep):
        values, _, marks, sums, _ = function_of(with_index, to_index)(m.a(x[keep]))
        return values * marks + sums.sin()

    def no_gradient_for_an_input(m, x, keep):
        return function_of(saving(torch.mul), lambda ctx, g: (g, None))(x[keep], m.a.bias)

    def dirty(m, x, keep):
        h = m.a(x[keep])
        early = h + 1
        function_of(clipped_in_place, lambda ctx, gradient: gradient * 3)(h)
        return h * early

    def selects_in_backward(m, x, keep):
        return function_of(saving(torch.sin), where_positive)(m.a(x[keep]))

    def selects_in_forward(m, x, keep):
        def back(ctx, gradient):
            return torch.zeros(8, 4).index_put(ctx.saved_tensors[1:2], gradient * 2), None

        return function_of(saving(Tensor.__getitem__), back)(m.a(x), keep)

    def asks_for_a_size_in_backward(m, x, keep):
        def back(ctx, gradient):
            return gradient * (2 if gradient.shape[0] > 2 else 3)

        return function_of(saving(torch.sin), back)(m.a(x[keep]))

    def differentiates_in_backward(m, x, keep):
        return function_of(saving(torch.sign), by_autograd)(m.a(x[keep]))

    def second_derivative_by_a_saved_output(m, x, keep):
        return grad(exp(m.a(x[keep])).sum(), x, create_graph=True)

    def setup_context_and_vmap(m, x, keep):
        return torch.vmap(Cubed.apply)(m.a(x))[keep] + Cubed.apply(x[keep])

    def in_a_block(m, x, keep):
        if keep.sum() > 1:
            x = reverse(m.a(x), 2)
        return m.b(x)

    def custom_op(m, x, keep):
        return shrunk(m.a(x[keep]))

    def tensor_hooks(m, x, keep):
        h = m.a(x[keep])
        early = h.sin()
        h.register_hook(lambda gradient: gradient + 1)
        h.register_hook(lambda gradient: gradient * is_large)
        h.register_hook(torch.neg).remove()
        is_large = h > 0
        return h, early * h

    def hook_before_a_gradient(m, x, keep):
        h = m.a(x[keep])
        h.register_hook(lambda gradient: gradient.clamp(max=0.5))
        return h, *grad(h.square().sum(), [h, x], retain_graph=True)

    def hook_reads_a_later_tensor(m, x, keep):
        h = m.a(x[keep])
        y = h.exp()
        h.register_hook(lambda gradient: gradient / y)
        return y

    def equilibrium_hook(m, x, keep):
        h = m.a(x[keep])
        start = h.clone().detach().requires_grad_()
        step = m.a(start).tanh()
        h.register_hook(lambda g: g + grad(step, start, g, retain_graph=True)[0])
        return h

    def keeps_a_graph_for_backward(m, x, keep):
        def forward(ctx, x):
            with torch.enable_grad():
                ctx.x = x.detach().requires_grad_()
                ctx.y = ctx.x.sin()
            return ctx.y.detach()

        return function_of(forward, lambda ctx, g: grad(ctx.y, ctx.x, g))(m.a(x[keep]))

    def module_hooks(m, x, keep):
        h = m.a(x[keep])
        return doubling(h) + passing(h) + h


QUICK = ["gradient_reversal", "weights_as_inputs", "several_outputs", "dirty", "custom_op"]
QUICK += ["selects_in_backward", "tensor_hooks", "module_hooks"]
NAMES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in cases(Models)]


@pytest.mark.parametrize("name", NAMES)
def test_compiled_values_and_gradients_are_eagers(name):
    compiled(Net(getattr(Models, name)))


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.sweep) for x in cases(Models)])
def test_jax_uses_the_backward_pass(name):
    in_jax(Net(getattr(Models, name)))


@pytest.mark.parametrize(
    "name", ["selects_in_backward", "differentiates_in_backward", "module_hooks"]
)
def test_a_saved_program_keeps_the_backward_pass(name):
    saved_and_loaded(Net(getattr(Models, name)))


def test_the_handwritten_gate_trains():
    program = load_program("reported", "handwritten_gate_backward")
    assert_trains_like_eager(program.build(), *map(program.inputs, SEEDS))


def test_a_second_derivative_is_refused_if_it_is_once_differentiable():
    once = function_of(saving(torch.sin), once_differentiable(lambda ctx, g: g * 2), "Once")
    compiled(Net(lambda m, x, keep: once(x[keep])), [3])
    fast = refimpl.compile(lambda x: grad(once(x).square().sum(), x, create_graph=True)[0])
    with pytest.raises(refimpl.UnsupportedError, match="Once, which is once_differentiable"):
        fast(call(3)[0].requires_grad_()).sum().backward()


def checked(ctx, gradient):
    torch._check(gradient.min().item() > -10, lambda: "the gradient is too small")
    return gradient


def guarded(m, x, keep):
    return function_of(saving(torch.sin), checked)(m.a(x[keep]))


def test_a_check_that_fails_in_a_backward_pass_is_reported_and_sets_no_gradient():
    model = Net(guarded)
    fast = refimpl.compile(model)
    with pytest.raises(refimpl.CheckError, match=r"too small(.|\n)*torch._check"):
        (fast(*call(5)) * -20).sum().backward()
    assert model.a.weight.grad is None
    fast(*call(5)).sum().backward()
    torch.testing.assert_close(model.a.bias.grad, torch.full((4,), 5.0))


def test_that_check_fails_a_call_that_differentiates_itself():
    model = Net(guarded)
    fast = refimpl.compile(lambda scale, *args: grad((model(*args) * scale).sum(), model.a.bias))
    torch.testing.assert_close(fast(torch.tensor(2.0), *call(5))[0], torch.full((4,), 10.0))
    with pytest.raises(refimpl.CheckError, match="too small"):
        fast(torch.tensor(-20.0), *call(5))


def test_under_jax_grad_that_check_gives_nan():
    net = refimpl.to_jax(Net(guarded), call(5))

    def loss(params, scale):
        return net.apply(params, net.buffers, *to_jax_args(call(5)))[0].data.sum() * scale

    good, bad = (jax.grad(loss)(net.params, scale)["a.bias"] for scale in (2.0, -20.0))
    assert (good == 10).all()
    assert jax.numpy.isnan(bad).all()
