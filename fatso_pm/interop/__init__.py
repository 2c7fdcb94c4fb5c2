"""Adapters for Bambi, `pymc.dims`, and the variable factories of pymc-extras and pymc-marketing.

Importing this module lets pymc-extras and pymc-marketing load a stored `Factory`.
"""

from contextlib import suppress

from fatso_pm.interop.factory import Factory
from fatso_pm.interop.stored import is_stored_factory

__all__ = ["Factory"]

with suppress(ModuleNotFoundError):
    from pymc_extras.deserialize import DESERIALIZERS, Deserializer

    # It must come first, since the entry for `Prior` claims every dict that has a "dist".
    DESERIALIZERS.insert(0, Deserializer(is_stored_factory, Factory.from_dict))
