"""What replaces parts of transformers' model so that it runs packs: attention, experts, fused layers and the head."""
