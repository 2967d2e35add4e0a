"""Naming the fields inside a nested record by dotted paths, such as `translation.en`."""

from collections.abc import Iterator, Mapping


def _is_chat(items: list[object]) -> bool:
    """Tells whether a list holds chat messages, of which the last is the assistant's reply."""
    messages = [m for m in items if isinstance(m, dict) and isinstance(m.get("content"), str)]
    return len(messages) == len(items) > 1 and messages[-1].get("role") == "assistant"


def _paths(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    if isinstance(value, list):
        if _is_chat(value):
            *before, reply = (message["content"] for message in value)
            yield ".".join([*path, "user"]), "\n".join(before)
            yield ".".join([*path, "assistant"]), reply
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield ".".join(path), value
        return
    for name, inner in value.items():
        yield from _paths(inner, (*path, str(name)))


def flattened(record: object) -> dict[str, object]:
    """Lists the innermost values of a record.

    The items of a list are named by their positions. A list of chat messages also has `assistant`,
    which is the last reply, and `user`, which is all the messages before it, a line each.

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
