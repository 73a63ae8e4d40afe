"""What the model does above the dispatcher, where torch would ask for a value or hide a call."""
