"""Random tensors: their values, their places in memory, and ways to spoil an argument."""

import math

import torch
from references import reals

REAL = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FLOATING = [*REAL, torch.complex64, torch.complex128]
# Around the widths of a vector, a warp, a chunk and a tile.
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 31, 33, 64, 129, 513, 1025, 4100, 9001]
INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
FLOATS = [math.nan, math.inf, -math.inf, -1.0, -0.0, 5e-324, 1e-40, 1.0, 1.5, 1e38, 1e39, 1.7e308]


def state_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def map_tensors(function, args):
    """Calls `function(name, tensor)` for every tensor among the arguments, also in lists."""

    def mapped(name, value):
        if isinstance(value, list):
            return [mapped(name, item) for item in value]
        return function(name, value) if isinstance(value, torch.Tensor) else value

    return {name: mapped(name, value) for name, value in args.items()}


def named_tensors(args):
    found = []
    map_tensors(lambda *pair: found.append(pair), args)
    return found


class Source:
    """Makes CPU tensors. "special" values include NaN, infinities, zeros and denormals, and "huge"
    ones also those whose squares overflow or vanish."""

    def __init__(self, random, values, most_elements):
        self.random, self.values, self.most_elements = random, values, most_elements
        torch.manual_seed(random.getrandbits(32))

    def pick(self, *choices):
        return self.random.choice(choices)

    def shape(self, *ranks):
        rank = self.pick(*ranks or (0, 1, 1, 2, 2, 3, 4, 5, 7))
        shape = []
        for _ in range(rank):
            room = self.most_elements // math.prod(max(size, 1) for size in shape)
            shape.append(self.pick(*[size for size in SIZES if size <= room]))
        return self.random.sample(shape, rank)

    def tensor(self, shape, dtype, *, positive=False):
        tensor = torch.randn(shape, dtype=dtype)
        numbers, info = reals(tensor).view(-1), torch.finfo(dtype)
        if positive:
            numbers.abs_().add_(0.05)
        odd = [math.nan, math.inf, -math.inf, 0.0, -0.0, info.tiny / 4, -info.tiny * info.eps]
        if self.values == "huge":
            odd += [info.max, -info.max, info.max**0.6, info.tiny, -(info.tiny**0.6)]
        if self.values != "tame" and len(numbers) > 0:
            for _ in range(self.pick(0, 1, 5)):
                value = self.pick(*odd)
                numbers[self.random.randrange(len(numbers))] = abs(value) if positive else value
        return tensor

    def tensors(self, dtypes=FLOATING, ranks=(), **options):
        count = self.pick(1, 1, 2, 3)
        return [
            self.tensor(self.shape(*ranks), self.pick(*dtypes), **options) for _ in range(count)
        ]

    def like(self, params, *, state=False, **options):
        dtypes = [state_dtype(param.dtype) if state else param.dtype for param in params]
        return [self.tensor(p.shape, d, **options) for p, d in zip(params, dtypes, strict=True)]

    def compensations(self, params):
        narrow = [param for param in params if param.element_size() == 2]
        return [(param.float() * torch.randn(param.shape) * 1e-4) for param in narrow]

    def counters(self, params):
        least = 0.0 if self.values == "tame" else 1.0
        return [torch.tensor(self.pick(least, 1.0, 50.0)) for _ in params]

    def scheduled(self, name, *choices):
        value, dtype = self.pick(*choices), self.pick(None, None, torch.float32, torch.float64)
        if dtype is None:
            return {name: value, f"{name}_tensor": None}
        return {name: 0.0, f"{name}_tensor": torch.tensor(value, dtype=dtype)}


def placed(random, tensor, device, *, plain=False, may_expand=False):
    """A copy amid random bytes. Unless `plain`, with permuted dimensions, gaps and any offset."""
    strides, offset = tensor.contiguous().stride(), 16
    if not plain:
        strides, reach, offset = [0] * tensor.dim(), 1, random.choice([0, 1, 3, 4, 16])
        order = random.sample(range(tensor.dim()), tensor.dim())
        for dim in random.choice([order, sorted(order, reverse=True)]):
            if tensor.shape[dim] <= 1:
                strides[dim] = random.randrange(100)
            elif may_expand and random.random() < 0.1:
                tensor = tensor.narrow(dim, 0, 1).expand(tensor.shape)
            else:
                strides[dim] = reach * random.choice([1, 1, 1, 1, 2]) + random.choice([0, 0, 0, 1])
                reach = strides[dim] * tensor.shape[dim]
    extent = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    count = ((offset + extent) * tensor.element_size() // 16 + 8) * 16
    memory = torch.randint(1, 60, (count,), dtype=torch.uint8).view(tensor.dtype)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    memory.as_strided(tensor.shape, strides, offset)[distinct] = tensor[distinct]
    return memory.to(device).as_strided(tensor.shape, strides, offset)


def memory_of(tensor, dtype=torch.uint8):
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage())


def inside(random, tensor, host):
    """A view like `tensor` in the host's memory, or None if that has no room."""
    memory, like = memory_of(host, tensor.dtype), random.choice([tensor, tensor.contiguous()])
    like = host if host.shape == tensor.shape and random.random() < 0.6 else like
    start = host.storage_offset() * host.element_size() // tensor.element_size()
    offset = max(start + random.choice([0, 0, 0, 1, -1, 4]), 0)
    extent = sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    fits = tensor.numel() > 0 and offset + extent < len(memory)
    return memory.as_strided(like.shape, like.stride(), offset) if fits else None


def spoiled_tensor(random, tensor):
    def resized(change):
        shape = list(tensor.shape or [1])
        dim = random.randrange(len(shape))
        shape[dim] = max(change(shape[dim]), 0)
        return tensor.new_ones(shape)

    def misaligned():
        if tensor.is_complex():  # torch's own copy would crash.
            return tensor
        memory = bytearray(tensor.nbytes + 17)
        view = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel() + 1, offset=1)
        return view[:-1].view(tensor.shape).copy_(tensor)

    other = [*FLOATING, torch.int64, torch.int32, torch.uint8, torch.bool, torch.float8_e5m2]
    return random.choice(
        [
            lambda: tensor.new_ones(tensor.shape, dtype=random.choice(other)),
            lambda: resized(lambda size: size + random.choice([-1, 1])),
            lambda: resized(lambda size: 0),
            lambda: tensor.unsqueeze(random.randint(0, tensor.dim())),
            lambda: tensor.flatten(),
            lambda: tensor.transpose(0, -1),
            lambda: tensor.new_ones(()),
            lambda: tensor.new_ones(()).expand(tensor.shape),
            lambda: placed(random, tensor.cpu(), tensor.device),
            lambda: tensor.conj(),
            lambda: tensor.new_ones(tensor.shape).to_sparse(),
            lambda: None,
            misaligned,
        ]
    )()


def spoiled(random, value, kind):
    """Another value for an argument whose schema has the type `kind`. It may happen to be valid."""
    if isinstance(value, list):
        filler = torch.ones(2) if "Tensor" in kind else 0
        if not value or random.random() < 0.2:
            return random.choice([value[:-1], [], [*value, filler]])
        at = random.randrange(len(value))
        return [*value[:at], spoiled(random, value[at], kind), *value[at + 1 :]]
    if "Tensor" in kind:
        return spoiled_tensor(random, torch.ones(()) if value is None else value)
    if kind == "str":
        return random.choice(["", "euclidean\0", "Entropy"])
    if kind == "bool":
        return not value
    return random.choice(FLOATS if "float" in kind else INTEGERS)
