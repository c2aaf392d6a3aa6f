"""The tensors of a launch, as the only memory that it may touch."""

import numpy as np
import torch


class Fault(RuntimeError):
    """What a GPU would trap on, or get wrong."""


class Memory:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.regions = []  # (address, bytes)
        for tensor in (t for t in tensors if t.numel()):
            elements = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
            begin = tensor.storage_offset() * tensor.element_size()
            whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            self.regions.append((tensor.data_ptr(), whole[begin : begin + elements * tensor.element_size()]))

    def find(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of the tensor that holds all these accesses, and each one's indices into them."""
        if (addresses % size).any():
            raise Fault(f"a {size}-byte access is misaligned")
        low, high = int(addresses.min()), int(addresses.max()) + size
        for start, content in self.regions:
            if start <= low and high <= start + content.size:
                return content, (addresses - np.uint64(start)).astype(np.int64)[:, None] + np.arange(size)
        raise Fault("an access is out of bounds")
