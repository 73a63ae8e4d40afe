def test_a_first_call_may_set_the_model_up_with_ops_that_later_calls_use_too():
    class Scaled(torch.nn.Module):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.tensor(float(len(x))).log2().item()
            return x.log2() * torch.tensor([self.scale])

    x = torch.arange(1.0, 9)
    torch.testing.assert_close(refimpl.trace(Scaled(), (x,)).module()(x), Scaled()(x))
