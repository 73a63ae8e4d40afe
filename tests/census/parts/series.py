"""Inputs for time series, with values missing where a model can be told so."""

import torch

from tests.census.case import Case
from tests.census.parts.inputs import BATCH, accepted

FORECASTERS = {
    "autoformer": "AutoformerForPrediction",
    "informer": "InformerForPrediction",
    "time_series_transformer": "TimeSeriesTransformerForPrediction",
}


def _observed(*shape):
    return (torch.rand(shape) < 0.8).float()


def _past(model):
    shape = (BATCH, model.config.context_length, model.config.num_input_channels)
    offered = {"past_values": torch.randn(shape), "past_observed_mask": _observed(*shape)}
    return accepted(model.forward, offered)


def classification(model):
    return Case(model, _past(model), {"target_values": torch.tensor([0, 1])})


def regression(model):
    targets = torch.randn(BATCH, model.config.num_targets)
    return Case(model, _past(model), {"target_values": targets})


def prediction(model):
    """Series of different lengths."""
    offered = {"past_values": [torch.randn(32), torch.randn(19) + 5], "freq": [0, 1]}
    future = torch.randn(BATCH, model.config.horizon_length)
    return Case(model, accepted(model.forward, offered), {"future_values": future})


def forecast(model):
    """The future's values are an input, since the decoder is taught by them."""
    config = model.config
    lengths = {
        "past": config.context_length + max(config.lags_sequence),
        "future": config.prediction_length,
    }
    inputs = {}
    for when, length in lengths.items():
        inputs[f"{when}_values"] = torch.randn(BATCH, length)
        inputs[f"{when}_time_features"] = torch.randn(BATCH, length, config.num_time_features)
        inputs[f"{when}_observed_mask"] = _observed(BATCH, length)
    return Case(model, inputs, {"future_observed_mask": inputs.pop("future_observed_mask")})
