"""Trees of NumPy arrays and torch tensors."""

import warnings

import ml_dtypes
import numpy as np
import torch

import treevault


def grid(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def tensor(*shape, dtype=torch.float32):
    return torch.from_numpy(grid(*shape)).to(dtype, copy=True)


def twice(value, twin=lambda value: value):
    return {"a": value, "b": [twin(value)]}


def structured(align):
    inner = np.dtype([("x", ">i2"), ("y", "U2")], align=align)
    array = np.zeros(3, np.dtype([("id", "u1"), ("pos", "f8", (2,)), ("in", inner)], align=align))
    array["id"], array["pos"], array["in"] = [1, 2, 3], 0.5, (258, "é")
    return array


def used(generator):
    generator.standard_normal()
    return generator


def spawned():
    generator = used(np.random.default_rng(2**100))
    generator.spawn(2)
    return generator


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))


def training_state():
    net = model()
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    net(tensor(2, 3)).square().sum().backward()
    optimizer.step()
    scheduler.step()
    return {"opt": optimizer.state_dict(), "scheduler": scheduler.state_dict()}


def quietly(make):
    def quiet():
        with warnings.catch_warnings(action="ignore"):
            return {"t": make()}

    return quiet


def with_attributes():
    parameter = torch.nn.Parameter(tensor(2))
    parameter.no_decay = True
    return {"p": parameter}


class MyTensor(torch.Tensor):
    pass


EXACT = {
    "array as the root": lambda: grid(2, 3),
    "NumPy dtypes": lambda: {
        name: grid(3, dtype=name)
        for name in [
            "?",
            "i1",
            "i2",
            "i4",
            "i8",
            "u1",
            "u2",
            "u4",
            "u8",
            "f2",
            "f4",
            "f8",
            "c8",
            "c16",
        ]
    },
    "NumPy bfloat16, float8 and int4": lambda: {
        name: grid(4, dtype=getattr(ml_dtypes, name))
        for name in ("bfloat16", "float8_e4m3fn", "int4")
    },
    "NumPy scalars beside 0-d arrays": lambda: {
        "s": np.float32(1.5),
        "z": np.array(1.5, np.float32),
        "d": np.float64(2),
        "b": np.True_,
        "u": np.str_("x"),
    },
    "NumPy scalars as keys": lambda: {np.int64(3): 1, np.str_("a"): 2},
    "NumPy NaN payloads": lambda: {
        "a": np.array([0x7FC00123, 0x7F800001, 1 << 31], np.uint32).view(np.float32)
    },
    "NumPy zero-size": lambda: {"a": grid(0, 3), "b": grid(2, 0, dtype="i8"), "c": grid(0, 3)},
    "NumPy strided": lambda: {"a": grid(6, 8)[::2, ::-3], "b": np.broadcast_to(grid(3), (4, 3))},
    "NumPy Fortran order": lambda: {"a": np.asfortranarray(grid(3, 4, 5))},
    "NumPy big-endian": lambda: {
        "a": grid(3, dtype=">f4"),
        "b": grid(2, dtype=">c16"),
        "c": np.array(["ab"], ">U2"),
    },
    "NumPy datetime64": lambda: {
        "a": np.array(["2026-01-01", "NaT"], "M8[ns]"),
        "b": np.timedelta64(3, "D"),
        "c": np.array([1], "m8[25s]"),
    },
    "NumPy strings": lambda: {"u": np.array(["a", "🙂bc"]), "s": np.array([b"a", b"bc"])},
    "NumPy variable-width strings": lambda: {
        "t": np.array([["a", "bcd"]], np.dtypes.StringDType())
    },
    "NumPy structured": lambda: {"a": structured(False), "b": structured(True)},
    "NumPy masked": lambda: {
        "a": np.ma.MaskedArray(grid(3), [0, 1, 0], fill_value=-1, hard_mask=True),
        "b": np.ma.MaskedArray(grid(2)),
    },
    "NumPy tied": lambda: twice(grid(3)),
    "NumPy equal but apart": lambda: twice(grid(3), np.copy),
    "NumPy over several blobs": lambda: {"a": grid(1100, 1000)},
    "NumPy dtypes as values": lambda: {
        "a": np.dtype(">i4"),
        "b": np.float32,
        "c": ml_dtypes.bfloat16,
    },
    "NumPy RNG state": lambda: {
        "a": np.random.RandomState(1).get_state(),
        "b": spawned().bit_generator.state,
    },
    "NumPy generators": lambda: {
        "a": spawned(),
        "b": used(np.random.RandomState(1)),
        "c": used(np.random.Generator(np.random.Philox(3))),
    },
    "torch dtypes": lambda: {
        str(dtype): tensor(3, dtype=dtype)
        for dtype in (
            torch.bool,
            torch.uint8,
            torch.uint16,
            torch.int64,
            torch.half,
            torch.double,
            torch.cdouble,
        )
    },
    "torch bfloat16 and float8": lambda: {
        str(dtype): tensor(4, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    },
    "torch complex32": quietly(lambda: tensor(3, dtype=torch.complex32)),
    "torch 0-d and zero-size": lambda: {"a": tensor(), "b": tensor(0, 3), "c": tensor(0, 3)},
    "torch conj and neg bits": lambda: {
        "a": (tensor(3) * 1j).conj(),
        "b": (tensor(3) * 1j).conj().imag,
    },
    "torch beside its conjugate": lambda: twice(tensor(3) * 1j, torch.conj),
    "torch transposed": lambda: {"a": tensor(3, 4).T},
    "torch channels_last": lambda: {
        "a": tensor(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "b": tensor(2, 3, 1, 1).to(memory_format=torch.channels_last),
    },
    "torch expanded": lambda: {"a": tensor(3).expand(2, 3)},
    "torch small view": lambda: {"a": tensor(1000, 100)[3:5, ::2]},
    "torch requires_grad": lambda: {"a": tensor(2).requires_grad_()},
    "torch Parameter": lambda: {
        "a": torch.nn.Parameter(tensor(2)),
        "b": torch.nn.Parameter(tensor(2), False),
    },
    "torch attributes": with_attributes,
    "torch tied": lambda: twice(tensor(3), torch.detach),
    "torch Parameter tied to its data": lambda: twice(torch.nn.Parameter(tensor(3)), torch.detach),
    "torch equal but apart": lambda: twice(tensor(3), torch.clone),
    "torch sparse COO": quietly(
        lambda: torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (4,))
    ),
    "torch sparse CSR": quietly(lambda: torch.eye(3).to_sparse_csr()),
    "torch sparse BSC": quietly(lambda: torch.eye(4).to_sparse_bsc((2, 2))),
    "torch quantized": quietly(lambda: torch.quantize_per_tensor(tensor(4), 0.1, 3, torch.qint8)),
    "torch quantized by channel": quietly(
        lambda: torch.quantize_per_channel(
            tensor(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8
        )
    ),
    "torch meta": lambda: {
        "a": torch.empty(2, 3, device="meta"),
        "b": torch.empty(2, 3, device="meta").T,
    },
    "torch values": lambda: {
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
        "device": torch.device("cuda", 1),
        "layout": torch.strided,
    },
    "torch version": lambda: {"v": torch.__version__},
    "torch return type": lambda: {"a": tensor(2, 3).max(0)},
    "torch RNG state": lambda: {"a": torch.Generator().manual_seed(3).get_state()},
    "torch generator": lambda: {"a": torch.Generator().manual_seed(3)},
    "torch state_dict": lambda: model().state_dict(),
    "torch optimizer and scheduler": training_state,
    "Zero": lambda: {"mu": treevault.Zero((300, 200), "float32")},
    "PartitionSpec": lambda: {
        "a": treevault.PartitionSpec(
            "x", None, ("y", "z"), treevault.PartitionSpec.UNCONSTRAINED, unreduced={"u"}
        )
    },
}

REFUSED = {
    "NumPy object array": lambda: {"a": np.array([1, "a", None], object)},
    "NumPy subclass": lambda: {"a": structured(False).view(np.recarray)},
    "torch subclass": lambda: {"a": tensor(2).as_subclass(MyTensor)},
    "torch module": lambda: {"a": model()},
}
