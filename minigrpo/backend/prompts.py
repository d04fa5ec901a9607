"""What a run needs of the tokenizer beyond the core: the lengths of many prompts, right answers, and further turns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError
from ..tokenizer import DISARM, MARKED_CHAT, Prompt, Tokenizer

THOUGHT_END = "\n</think>\n\n"
COUNTED = 1_000_000  # a text of up to this many characters is always tokenized, to report its length


class RunTokenizer(Tokenizer):
    def __init__(self, folder: Path, config: Config) -> None:
        try:
            date = datetime.fromisoformat(config.date) if config.date else None
        except ValueError as error:
            raise UserError(f"--date must be like 2025-12-31, not {config.date!r}") from error
        names = ("stop_text", "raw_prompts", "template_arguments")
        super().__init__(folder, date=date, **{name: getattr(config, name) for name in names})
        opening = config.answer_opening
        if self.template and opening and "</think>" not in opening:
            # If the template opens a <think> section, it is closed before the answer's opening.
            self.thought_end = THOUGHT_END if self.render(MARKED_CHAT[:1], True).rstrip().endswith("<think>") else ""

    def continuation(self, text: str) -> list[int]:
        """Ids of text that follows a prompt."""
        return self.encode_pieces([text] if text else [], opens=False)

    def closing(self, prompt: Prompt) -> list[int]:
        """The stop token for an answer to this prompt: the end of a turn in a chat, and else EOS."""
        end = None if isinstance(prompt, str) and not self.is_raw(prompt) else self.end_of_turn()
        return self.stops[:1] if end is None else [end]

    def next_turn(self, completion: Sequence[int], message: str) -> list[int]:
        """The ids that follow a completion in a chat: its turn's end, a user's message, and the assistant's cue."""
        chat = [*MARKED_CHAT, {"role": "user", "content": self.disarm(message)}]
        after_completion = self.render(chat, True).partition(DISARM)[2] + self.thought_end
        ids = self.encode_pieces(self.split(after_completion), opens=False)
        already_closed = ids[:1] == list(completion[-1:]) and ids[0] in self.stop_ids
        return ids[1:] if already_closed else ids

    def lengths(self, prompts: Sequence[Prompt], limit: int, tools: Sequence[Any] = ()) -> Iterator[float]:
        """Each prompt's length in tokens; infinite if it is far over the limit, and too long to count quickly."""

        def counted(pieces: Iterable[int | str], opens: bool) -> dict[int | str, int]:
            texts = list({p for p in pieces if isinstance(p, str) and len(p) <= max(limit * self.longest, COUNTED)})
            return dict(zip(texts, map(len, self.encode_texts(texts, False, opens)), strict=True))

        for start in range(0, len(prompts), 1024):  # in batches, to use every core and count repeated text once
            chats = list(starmap(self.pieces, zip_longest(prompts[start : start + 1024], tools[start : start + 1024])))
            opening = counted((piece for pieces in chats for piece in pieces[:1]), opens=True)
            later = counted((piece for pieces in chats for piece in pieces[1:]), opens=False)
            for prompt, pieces in zip(prompts[start : start + 1024], chats, strict=True):
                length: float = len(self.encode("")) if isinstance(prompt, str) and not self.is_raw(prompt) else 0
                for n, piece in enumerate(pieces):
                    length += 1 if isinstance(piece, int) else (later if n else opening).get(piece, math.inf)
                yield length
