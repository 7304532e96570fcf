"""A simulated accelerator, on which torch's real pinning, pin thread, events and `torch.accelerator` run without a GPU.

Importing `device` registers it with torch as "sim", for the life of the process.
"""
