"""Give each image and video its tokens in a prompt, and every token its three positions."""

import re
from collections import deque
from collections.abc import Sequence

import torch

from qwen4exp.engine.prompts import Placeholder, Prompt
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import DecodedMedia
from qwen4exp.tokenizer import PAD_TOKENS, Tokenizer, marker_of


def expand_markers(text: str, media: Sequence[DecodedMedia], who: str) -> str:
    """Check that each item has a marker, and give a video a time and a marker for each pair.

    The tokenizer must see this text, since it may merge a time with what precedes it.
    """
    for kind, pad in PAD_TOKENS.items():
        if (found := text.count(pad)) != (given := sum(each.kind == kind for each in media)):
            raise Qwen4ExpError(
                f"the number of {kind}s is {given:,}, but {who} has a place for {found:,}. It must "
                f"have {marker_of(kind)} once for each."
            )
    marker, videos = marker_of("video"), [each for each in media if each.kind == "video"]
    clips = ("".join(f"<{at:.1f} seconds>{marker}" for at in each.seconds) for each in videos)
    pattern = f"{re.escape(marker)}|{re.escape(PAD_TOKENS['video'])}"
    return re.sub(pattern, lambda _: next(clips), text) if videos else text


def prompt_with(ids: list[int], media: Sequence[DecodedMedia], tokenizer: Tokenizer) -> Prompt:
    """Repeat each pad token in the ids of `expand_markers`, once for each token of its image.

    Text counts up on all three axes. An image's tokens add their row and their column to the
    position at which it starts, and the text after it goes on from its longer side.
    """
    if not media:
        return Prompt(ids)
    if absent := [pad for pad in PAD_TOKENS.values() if pad not in tokenizer.added]:
        raise Qwen4ExpError(f"the tokenizer has no token {absent[0]}. Use the checkpoint's own.")
    queues = {
        tokenizer.added[pad]: deque(part for x in media if x.kind == kind for part in x.patches)
        for kind, pad in PAD_TOKENS.items()
    }
    tokens, placeholders, positions = list[int](), [], []
    done = position = 0

    def add_text(end: int) -> None:
        tokens.extend(ids[done:end])
        positions.append(torch.arange(position, position + end - done, device="cpu").expand(3, -1))

    for index in [index for index, token in enumerate(ids) if token in queues]:
        add_text(index)
        position, patches = position + index - done, queues[ids[index]].popleft()
        placeholders.append(Placeholder(len(tokens), patches))
        tokens += [ids[index]] * len(patches.pixels)
        cells, width = torch.arange(len(patches.pixels), device="cpu"), patches.grid[1]
        positions.append(position + torch.stack([cells * 0, cells // width, cells % width]))
        done, position = index + 1, position + max(patches.grid)
    add_text(len(ids))
    return Prompt(tokens, positions=torch.cat(positions, 1), placeholders=placeholders)
