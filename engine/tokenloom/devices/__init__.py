"""The machine: choosing a device and its back end, measuring it, and checking that it computes rightly."""
