"""A time model for the TPU kernels, read from the schedules that the offline compiler makes."""
