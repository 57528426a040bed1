"""NumPy's random generators, with the seed sequences that `spawn` draws on."""

from functools import partial
from typing import Any

from numpy import random

from treevault.adapters.standard.containers import stateful_codec

_BIT_GENERATORS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (random.PCG64, random.PCG64DXSM, random.MT19937, random.Philox, random.SFC64)
}


def _build_bits(cls: Any, state: Any, seed_seq: Any) -> Any:
    bits = cls(seed_seq)
    bits.state = state
    return bits


def _copy_bits(bits: Any, loaded: Any) -> None:
    bits.__setstate__(loaded.__getstate__())


def _build_legacy(state: Any) -> random.RandomState:
    generator = random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


CODECS = [
    *(
        stateful_codec(
            cls,
            f"numpy.random.{name}",
            lambda bits: {"state": bits.state, "seed_seq": bits.seed_seq},
            partial(_build_bits, cls),
            _copy_bits,
        )
        for name, cls in _BIT_GENERATORS.items()
    ),
    stateful_codec(
        random.SeedSequence,
        "numpy.random.SeedSequence",
        lambda sequence: dict(sequence.state),
        random.SeedSequence,
        lambda sequence, loaded: sequence.__init__(**loaded.state),
    ),
    stateful_codec(
        random.Generator,
        "numpy.random.Generator",
        lambda generator: {"bit_generator": generator.bit_generator},
        random.Generator,
        lambda generator, loaded: _copy_bits(generator.bit_generator, loaded.bit_generator),
    ),
    stateful_codec(
        random.RandomState,
        "numpy.random.RandomState",
        lambda generator: {"state": generator.get_state(legacy=False)},
        _build_legacy,
        lambda generator, loaded: generator.set_state(loaded.get_state(legacy=False)),
    ),
]
