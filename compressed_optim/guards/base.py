"""What a guard keeps in a checkpoint."""

from copy import deepcopy
from typing import ClassVar

from compressed_optim.rules.spec import Header


class Guard:
    SAVED: ClassVar[Header] = {}  # the attributes that are saved if set, and their defaults

    def __init__(self) -> None:
        vars(self).update(deepcopy(self.SAVED))

    def saved(self) -> Header:
        return {name: deepcopy(value) for name in self.SAVED if (value := getattr(self, name))}

    def load(self, header: Header) -> None:
        vars(self).update({name: deepcopy(header.get(name, v)) for name, v in self.SAVED.items()})
