"""What the host does in a step, at real sizes, beside a GPU's arithmetic."""
