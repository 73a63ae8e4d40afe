"""What the model asks of autograd: gradients, and backward passes that it writes by hand."""
