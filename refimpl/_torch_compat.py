from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["CustomOpDef", "OpOverload", "OpOverloadPacket"]
