"""Naming the fields inside a nested record by dotted paths, such as `translation.en`."""

from collections.abc import Iterator, Mapping


def _is_chat(items: list[object]) -> bool:
    messages = [m for m in items if isinstance(m, dict) and isinstance(m.get("content"), str)]
    return len(messages) == len(items) > 0 and all("role" in message for message in messages)


def _paths(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    if isinstance(value, list):
        if _is_chat(value):
            texts, has_reply = [m["content"] for m in value], value[-1]["role"] == "assistant"
            yield ".".join([*path, "user"]), "\n".join(texts[:-1] if has_reply else texts)
            if has_reply:
                yield ".".join([*path, "assistant"]), texts[-1]
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield ".".join(path), value
        return
    for name, inner in value.items():
        yield from _paths(inner, (*path, str(name)))


def flattened(record: object) -> dict[str, object]:
    """Lists the innermost values of a record.

    The items of a list are named by their positions. A list of chat messages also has `assistant`,
    which is the reply that it ends with, and `user`, which is all the other messages, a line each.

    Args:
      record: a JSON object or array.

    Returns:
      Each value by its dotted path. A field whose own name has a dot wins over such a path.

    >>> flattened({"pair": {"en": "dog", "de": ["Hund"]}})
    {'pair.en': 'dog', 'pair.de.0': 'Hund'}
    """
    found = dict(_paths(record, ()))
    own = record.items() if isinstance(record, Mapping) else ()
    return found | {name: value for name, value in own if name in found}
