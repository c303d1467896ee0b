"""Present population, trip flows and commuting, estimated from stays and trips."""
