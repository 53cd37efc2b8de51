"""Why a conversion is left: the operators on its two sides that could not follow the other."""

from gearsweep_workers.layout.network import Operator, Port
from gearsweep_workers.layout.offers import Offers

_MOST_STEPS = 32


def conversion_reason(offers: Offers, writer: Port, reader: Port) -> str:
    return f"between {_blamed(offers, writer[0])!r} and {_blamed(offers, reader[0])!r}"


def _blamed(offers: Offers, start: Operator) -> Operator:
    """Return the nearest operator that holds this one in its layout."""
    network = offers.network
    near = [start]
    for operator in near:
        if operator.is_fixed or operator in offers.refusers or not offers.rules(operator):
            return operator
        for port, name in enumerate(operator.values[:_MOST_STEPS]):
            if len(network.shape(name)) > 1 and name not in network.model.constants:
                layout = network.layout_at(operator, port)
                for other in network.ports[network.value(name)][:_MOST_STEPS]:
                    is_new = len(near) < _MOST_STEPS and other[0] not in near
                    if is_new and network.layout_at(*other) == layout:
                        near.append(other[0])
    return start
