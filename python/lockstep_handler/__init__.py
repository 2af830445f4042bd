"""Run your own model as Lockstep's ranks: subclass Handler, and call serve(). The manual is docs/reference/handlers.md."""

from ._files import load_object, load_tensor, save_object, save_tensor
from ._handler import Cancelled, Handler, InvalidItem, Item

__all__ = ["Cancelled", "Handler", "InvalidItem", "Item", "load_object", "load_tensor", "save_object", "save_tensor"]
