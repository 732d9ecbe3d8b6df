"""The list of what has been promised, and the rules by which a tree may differ from it.

A line is `KIND NAME: VALUE`. Each batch of lines ends with a seal, the SHA-256 of all before it.
"""

import hashlib
import re

PREAMBLE = "# The binary interface. It only grows, by `tests/abi/guard add`: see docs/compatibility.md.\n"
# Kinds whose first number may rise. A later line then takes the place of the earlier one.
RISING = ("sized", "limit")


class Broken(Exception):
    pass


def digest(data):
    return hashlib.sha256(data).hexdigest()


def appended(text, items):
    text += "".join(f"{key}: {value}\n" for key, value in items.items())
    return f"{text}seal {digest(text.encode())}\n"


def read(text):
    """The items of a list, which must be as it was sealed."""
    items, sealed = {}, 0
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines):
        if line.startswith("seal "):
            if line != f"seal {digest(''.join(lines[:number]).encode())}\n":
                raise Broken(f"the list has been edited between its lines {sealed + 1} and {number + 1}")
            sealed = number + 1
        elif ": " in line and not line.startswith("#"):
            key, value = line.rstrip("\n").split(": ", 1)
            items[key] = value
    if sealed != len(lines) or not lines:
        raise Broken(f"the list has been edited after its line {sealed}: it does not end with a seal")
    return items


def numbers(value):
    return [int(it) for it in re.findall(r"\d+", value)]


def is_reserve(key):
    return bool(re.fullmatch(r"field Dist\w+\.reserved\w*", key))


def misplaced(key, value, listed):
    """Why a new field cannot be where it is, if it cannot. Old programs leave padding undefined."""
    struct = key.split()[1].split(".")[0]
    start, size = numbers(value)[:2]
    for other, room in listed.items():
        if is_reserve(other) and other.startswith(f"field {struct}."):
            first, length = numbers(room)[:2]
            if first <= start and start + size <= first + length:
                return None
    if f"struct {struct}" in listed:
        return f"{struct} has no `size`, so it cannot grow"
    end = numbers(listed.get(f"sized {struct}", "0"))[0]
    return f"it lies within the {end} bytes that {struct} has had" if start < end else None


def new_padding(key, old, found):
    """The bytes that a struct of ours has grown by, and that belong to no field.

    An earlier library takes whatever a program has left in them for a field that it does not know.
    """
    if not key.startswith("sized Dist"):
        return 0
    former, prefix = numbers(old)[0], f"field {key.split()[1]}."
    fields = [numbers(value)[:2] for other, value in found.items() if other.startswith(prefix)]
    return numbers(found[key])[0] - former - sum(size for start, size in fields if start >= former)


def has_risen(key, old, new):
    old, new = numbers(old), numbers(new)
    return key.split()[0] in RISING and new[0] > old[0] and new[1:] == old[1:]


def compare(listed, found):
    """What `found` breaks of `listed`, in words, and the items that it lawfully adds."""
    breaks, new = [], {}
    for key, old in listed.items():
        if is_reserve(key) or found.get(key) == old:
            continue
        if key not in found:
            breaks.append(f"{key} is gone")
        elif has_risen(key, old, found[key]):
            new[key] = found[key]
            if padding := new_padding(key, old, found):
                breaks.append(f"{key} has grown by {padding} bytes of padding: fill them with a `reserved` field")
        else:
            breaks.append(f"{key} was `{old}` and is `{found[key]}`")
    for key, value in found.items():
        if key in listed:
            continue
        if key.startswith("field ") and (reason := misplaced(key, value, listed)):
            breaks.append(f"{key} is new, but {reason}")
        else:
            new[key] = value
    return breaks, new
