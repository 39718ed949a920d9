"""Images in the forward pass: the frozen tower that encodes them, and what the decoder needs to read its features."""
