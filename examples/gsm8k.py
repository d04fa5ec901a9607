"""The reward of gsm8k.yaml. A row's `answer` is a worked solution that ends in "#### 72"."""

import re


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def right(completions: list[list[dict[str, str]]], answer: list[str]) -> list[float]:
    """1 if the completion's last number is the solution's."""
    pairs = zip(completions, answer, strict=True)
    return [float(last_number(completion[0]["content"]) == last_number(solution)) for completion, solution in pairs]
