"""Run as a new process: load each case from each (location, run) and print what differs."""

import json
import sys

import treevault
from tests import corpus
from tests.corpus.compare import differences


def check(vault, run, name):
    expected = (corpus.EXACT | corpus.WITH_FUNCTIONS)[name]()
    try:
        loaded = vault.load(run, like=expected if name in corpus.WITH_FUNCTIONS else None)
    except treevault.TreevaultError as error:
        return [repr(error)]
    return differences(expected, loaded)


def check_all(runs_by_location):
    found = {}
    for location, runs in runs_by_location.items():
        with treevault.open(location) as vault:
            found |= {run: check(vault, run, name) for run, name in runs.items()}
    return found


if __name__ == "__main__":
    treevault.register_module(corpus.classes)
    print(json.dumps(check_all(json.load(sys.stdin))))
