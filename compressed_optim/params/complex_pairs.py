"""Complex tensors as pairs of reals, which is how torch's optimizers train them."""

import torch
from torch import Tensor

from compressed_optim.params.shards import box_of, is_sharded, local, spread


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor gains a last dimension of two, as a view if it can. Others are returned."""
    if not tensor.is_complex():
        return tensor
    if is_sharded(tensor):
        box = box_of(tensor)._replace(shape=list(shape(tensor)))
        return spread(as_real(local(tensor)), box, tensor)
    if tensor.layout is torch.strided:
        return torch.view_as_real(tensor.detach().resolve_conj())
    listed = tensor.detach().to_sparse_coo().coalesce()
    values = as_real(listed.values())
    return torch.sparse_coo_tensor(listed.indices(), values, shape(tensor), check_invariants=False)


def as_complex(tensor: Tensor) -> Tensor:
    """The reverse, in new memory."""
    if is_sharded(tensor):
        box = box_of(tensor)._replace(shape=list(tensor.shape[:-1]))
        return spread(as_complex(local(tensor)), box, tensor)
    return torch.complex(*tensor.unbind(-1))


def shape(tensor: Tensor) -> tuple[int, ...]:
    """That of ``as_real``."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def make_viewable(parameter: Tensor) -> None:
    """So that a write to its pairs reaches it."""
    dense = (
        parameter.is_complex() and parameter.layout is torch.strided and not is_sharded(parameter)
    )
    if dense and (parameter.is_conj() or parameter.data_ptr() % parameter.element_size()):
        parameter.data = parameter.data.clone()


def expanded(mask: Tensor, parameter: Tensor) -> Tensor:
    """A view with an element for each real number of the parameter."""
    return (mask.unsqueeze(-1) if parameter.is_complex() else mask).expand(shape(parameter))
