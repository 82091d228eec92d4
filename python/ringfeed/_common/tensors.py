"""Pickles tensors as arrays. It is imported only once a tensor has been met."""

from typing import Any

import torch

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reduce_tensor(tensor: Any) -> Any:
    """Pickles a tensor in plain memory as an array."""
    kind: Any = type(tensor)
    is_plain = (
        tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    )
    is_own = kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or hasattr(tensor, "__tensor_flatten__")
    if not is_plain or is_own or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return NotImplemented
    if kind is torch.Tensor:
        try:
            return torch.from_numpy, (tensor.numpy(),)
        except (TypeError, RuntimeError):
            pass
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach().resolve_conj().resolve_neg()
        array = data.view(_SAME_SIZE.get(data.element_size(), data.dtype)).numpy()
    return _tensor, (array, tensor.dtype, kind, tensor.requires_grad, vars(tensor))


def _tensor(array: Any, dtype: torch.dtype, kind: Any, requires_grad: bool, state: dict[str, Any]) -> Any:
    tensor = torch.Tensor._make_subclass(kind, torch.from_numpy(array).view(dtype), requires_grad)
    vars(tensor).update(state)
    return tensor
