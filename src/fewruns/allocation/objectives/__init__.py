"""The criteria on arrays: each has a value, a tangent plane, an update under a move and a conic form."""
