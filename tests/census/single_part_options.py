"""What the shrinking by name can't know about a single-part architecture."""

KEPT = set()


def options(model_type, config_class):
    return {}


def arguments(model_type, inputs, labels):
    return inputs, labels
