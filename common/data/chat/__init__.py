"""From chats to token ids, through the model's chat template, with a check that no text is lost."""
