"""A factory's arguments as the plain values that JSON holds, and back."""

from typing import Any

import xarray as xr

from fatso_pm.constraints.plain import from_plain, to_plain
from fatso_pm.distributions.fatso import UnsizedFATSO
from fatso_pm.errors import StorageError
from fatso_pm.interop.bases import Named, from_dist

FORMAT = 1
# pymc-marketing wants a name under "dist". Without our deserializer it looks that name up in PyMC,
# and quotes it in the error.
DIST = "Factory (run `import fatso_pm.interop` before loading)"


def is_stored_factory(data: Any) -> bool:
    """Say whether this is what `Factory.to_dict` returns."""
    return isinstance(data, dict) and "fatso_pm" in data


def require_readable(data: Any) -> None:
    """Refuse what is no stored factory, or is from a later release."""
    if not is_stored_factory(data):
        raise StorageError(f"This is not what Factory.to_dict returns: {data!r}.")
    if data["fatso_pm"] != FORMAT:
        raise StorageError(f"This Factory has the format {data['fatso_pm']}: upgrade fatso_pm.")


def write(value: Any) -> Any:
    """Return a base, a parameter or another argument in plain form."""
    if isinstance(value, UnsizedFATSO) or getattr(value, "owner", None) is not None:
        value = from_dist(value)
    if isinstance(value, Named):
        plain = {key: write(parameter) for key, parameter in value.parameters.items()}
        return {"named": value.distribution, "parameters": plain}
    if isinstance(value, xr.DataArray):
        return {"values": to_plain(value.to_numpy()), "dims": list(value.dims)}
    return to_plain(value)


def read(plain: Any, read_factory: Any) -> Any:
    """Invert `write`. ``read_factory`` reads this package's factories; pymc-extras reads others."""
    match plain:
        case {"named": name, "parameters": values}:
            return Named(name, {key: read(value, read_factory) for key, value in values.items()})
        case {"factory": data} if is_stored_factory(data):
            return read_factory(data)
        case {"values": values, "dims": dims}:
            return xr.DataArray(from_plain(values), dims=dims)
    return from_plain(plain)
