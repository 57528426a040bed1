"""Fuzz one parser with atheris: `python -m tests.fuzz.fuzz TARGET [libFuzzer options]`.

A failing input is left in the current directory as `crash-…`. Pass that file to run it again.
"""

import io
import json
import random
import sys
import tempfile
import zipfile
from pathlib import Path

import msgpack

ODD = [None, True, 0, -1, 1.0, 2**63, 1e308, float("nan"), "", "\ud800", [], {}, [[]], "U0", "V0"]


def mutate_bytes(data, most):
    import atheris

    return atheris.Mutate(data, most)


def mutate_data(data, rng, donors):
    """Change one place in parsed data, so that the result gets past the syntax."""
    if type(data) is str and data[:1] in ("[", "{") and rng.random() < 0.8:
        return json.dumps(mutate_data(json.loads(data), rng, donors))
    if type(data) in (list, dict) and data and rng.random() < 0.85:
        key = rng.choice(list(data) if type(data) is dict else range(len(data)))
        if rng.random() < 0.9:
            data[key] = mutate_data(data[key], rng, donors)
        elif rng.random() < 0.5:
            del data[key]
        elif type(data) is list:
            data.append(data[key])
        else:
            data.update(rng.choice([donor for donor in donors if type(donor) is dict]))
        return data
    if type(data) is str and rng.random() < 0.4:
        return mutate_bytes(data.encode(errors="replace"), 100).decode(errors="replace")
    return json.loads(json.dumps(rng.choice(ODD if rng.random() < 0.5 else donors)))


def mutate_whole(name, body, rng, donors):
    if name == "msgpack":
        return msgpack.packb(mutate_data(msgpack.unpackb(body), rng, donors))
    if name == "safetensors":
        end = 8 + int.from_bytes(body[:8], "little")
        text = json.dumps(mutate_data(json.loads(body[8:end]), rng, donors)).encode()
        return len(text).to_bytes(8, "little") + text + body[end:]
    if name == "npz":  # Within a member, and with its checksum made right again.
        with (
            zipfile.ZipFile(io.BytesIO(body)) as old,
            zipfile.ZipFile(out := io.BytesIO(), "w") as new,
        ):
            chosen = rng.choice(old.namelist())
            for member in old.namelist():
                data = old.read(member)
                data = mutate_bytes(data, len(data)) if member == chosen else data
                new.writestr(member, data, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
        return out.getvalue()
    return json.dumps(mutate_data(json.loads(body), rng, donors)).encode()


def parts(data):
    yield data
    if type(data) in (list, dict):
        for item in data.values() if type(data) is dict else data:
            yield from parts(item)


def main(name="", *options):
    import atheris  # Here, since the suite imports this file and does not need atheris.

    with atheris.instrument_imports(include=["treevault", "treevault_schemas"]):
        from tests.fuzz import targets
        from tests.library.formats.shelf import Shelf

    if name not in targets.NAMES:
        sys.exit(f"give one of the targets {', '.join(targets.NAMES)}")
    home = Path(tempfile.mkdtemp(prefix="treevault-fuzz-"))
    shelf = Shelf(home / "repository")
    (corpus := home / "corpus").mkdir()
    for number, seed in enumerate(targets.seeds(name, shelf)):
        (corpus / str(number)).write_bytes(seed)
    texts = targets.seeds("json", shelf) + targets.seeds("content", shelf)
    donors = [part for text in texts for part in parts(json.loads(text))]
    replay = any(not option.startswith("-") for option in options)

    def mutate(body, most, seed):
        rng = random.Random(seed)
        if name not in ("slice", "path") and rng.random() < 0.6:
            try:
                return mutate_whole(name, body, rng, donors)[:most]
            except Exception:  # This input is past parsing; change its bytes instead.
                pass
        return mutate_bytes(body, most)

    def run(data):
        targets.run(name, shelf, data, every_format=replay or sum(data) % 64 == 0)

    arguments = [sys.argv[0], "-max_total_time=60", "-timeout=20", *options]
    atheris.Setup(arguments + [str(corpus)] * (not replay), run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
