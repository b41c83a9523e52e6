"""swiglu's closed form, in float64."""

import torch

from fastnlp_ds.nn import swiglu


def closed_form(x, upstream, dim):
    (a, b), upstream = x.detach().double().chunk(2, dim), upstream.double()
    sigmoid = 1 / (1 + (-a).exp())
    to_a = upstream * b * sigmoid * (1 + a * (1 - sigmoid))
    return a * sigmoid * b, torch.cat([to_a, upstream * a * sigmoid], dim)


def assert_rounded_once(x, dim, function=swiglu, rows=slice(None)):
    x = x.detach().requires_grad_()
    out = function(x, dim)
    upstream = torch.randn(out.shape).to(out)
    out.backward(upstream)
    found = out.detach().cpu()[rows], x.grad.cpu()[rows]
    for actual, expected in zip(found, closed_form(x.cpu()[rows], upstream.cpu()[rows], dim), strict=True):
        assert actual.dtype == x.dtype
        torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(x.dtype).eps / 2 + 1e-5, atol=1e-4)
