"""The reward of the stored run: the number of lower-case letters."""


def letters(completions):
    return [sum("a" <= c <= "z" for c in text) for text in completions]
