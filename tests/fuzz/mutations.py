"""Damage to a file's bytes, and to the values that it holds."""

import copy
import json

PIECES = [
    *(bytes([one]) for one in b"\0\t\n\r \"#&'*,-.019:;<=>?[\\]{|}!%\x1b\x7f\x80\xff"),
    *(b"null", b"true", b"NaN", b"1e999", b"\\u0000", b"\\ud800", b"\\n", b"```", b"---\n", b"<<: ", b": ", b"\n  "),
    *(b"\xef\xbb\xbf", b"\xc2\xa0", b"\xc2\x85", b"\xe2\x80\xa8", b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(8)),
    *(b"!!binary ", b"!!set ", b"!!bool ", b"!!omap ", b"!!str ", b"!!int ", b"&a ", b"*a ", b"9" * 5000, b"[" * 3000),
]
VALUES = [
    *(None, True, False, 0, 1, -1, 2, -100, 0.5, 1.0, 2**31, 2**63, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "\n", "\0", "\x1b[2J", "\ud800", "é🙂", "a b", "0", "1e5", "null", "yes", "[", "[]", "{}", "[{}]"),
    *("x" * 5000, [], {}, [[]], [{}], [None], [0], [""], ["a", "b"], [["a", "b"]], {"": ""}, {"a": None}, {"a": []}),
]


def mutate_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size, other = rng.randint(0, len(data)), int(2 ** rng.uniform(0, 6)), rng.randint(0, len(data))
        piece = rng.choice(PIECES)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        new, replaced = rng.choice(
            [
                *[(flipped, 1)] * 3,
                (rng.randbytes(1), 1),
                (piece, 0),
                (piece, len(piece)),
                (piece, size),
                (b"", size),
                (data[other : other + size], 0),
                (b"", len(data)),
            ]
        )
        data = data[:at] + new + data[at + replaced :]
    return data


def mutate_value(rng, value, keys=(), values=()):
    """A copy of a list or dict. `keys` and `values` are those that mean something to the reader."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if slots := list(_slots(value)):
            other, place = rng.choice(slots)
            new = copy.deepcopy(rng.choice([rng.choice(VALUES), rng.choice(values or VALUES), other[place]]))
            _change(rng, *rng.choice(slots), new, rng.choice([*keys, "", "\n", "a" * 5000]))
    return value


def _slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


def _change(rng, parent, key, new, new_key):
    old = parent[key]
    match rng.choice(["replace"] * 3 + ["add", "add", "remove", "rename", "wrap", "extend"]):
        case "add" if isinstance(parent, list):
            parent.insert(key, new)
        case "add":
            parent[new_key] = new
        case "remove":
            del parent[key]
        case "rename" if isinstance(parent, dict):
            parent[rng.choice([new_key, key.upper(), f" {key}"])] = rng.choice([parent.pop, parent.get])(key)
        case "wrap":
            parent[key] = rng.choice([[old], [old, old], {new_key: old}, json.dumps(old), repr(old)])
        case "extend" if isinstance(old, str):
            parent[key] = rng.choice([f"{old}{new}", f"{new}{old}", f"{old},{old}"])
        case _:
            parent[key] = new
