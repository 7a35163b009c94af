"""Names the adapter that a request uses."""

import os
from dataclasses import dataclass

from tokenmill import _arguments as check


@dataclass(eq=False)
class LoRARequest:
    """A PEFT folder. It is read once for each name, id and path, or on every call with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False
    is_3d_lora_weight: bool = False

    def __post_init__(self) -> None:
        check.text("lora_name", self.lora_name)
        self.lora_int_id = check.integer("lora_int_id", self.lora_int_id, 1)
        if not isinstance(self.lora_path, str | os.PathLike):
            raise check.wrong_type("lora_path", "a path", self.lora_path)
        self.lora_path = os.fsdecode(self.lora_path)
        if not self.lora_path:
            raise ValueError("lora_path cannot be empty.")
        self.load_inplace = check.switch("load_inplace", self.load_inplace)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path

    # By name alone, as in vLLM.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and other.lora_name == self.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)
