"""From rows to chats: what each column means, in the shapes that people's data has."""
