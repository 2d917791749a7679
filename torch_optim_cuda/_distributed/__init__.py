"""What the optimizers need to know of DDP, FSDP2 and distributed checkpoint.

torch's modules for these take a second to import, so each is imported where it is first needed.
"""
