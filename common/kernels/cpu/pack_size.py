"""How many tokens a pack has on a CPU, unless --pack-tokens says."""

USUAL_TOKENS = 1280


def default_tokens(longest_sample: int | None) -> int:
    """Short samples get half a pack, so that a run which needs little memory for them takes little."""
    if longest_sample and longest_sample <= USUAL_TOKENS // 4:
        return USUAL_TOKENS // 2
    return USUAL_TOKENS
