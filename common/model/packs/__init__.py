"""Packs: how a batch is split between ranks and micro-batches, and laid out as a tree of prefixes without padding."""
