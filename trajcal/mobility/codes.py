"""Codes of user segments and of the gaps in a diary."""

SEGMENTS = ("resident", "commuter", "overnight_visitor", "day_visitor", "through", "machine", "unknown")
RESIDENT, COMMUTER, OVERNIGHT_VISITOR, DAY_VISITOR, THROUGH, MACHINE, UNKNOWN_SEGMENT = range(len(SEGMENTS))

# `outside`: the phone is not in the covered area. `unknown`: no record supports a position. `no_delivery`: likewise,
# because the user's records were not delivered.
GAP_KINDS = ("outside", "unknown", "no_delivery")
OUTSIDE_GAP, UNKNOWN_GAP, NO_DELIVERY_GAP = range(len(GAP_KINDS))
