"""Purpose codes of stays and trips."""

PURPOSES = ("home", "work", "other")
HOME, WORK, OTHER = range(len(PURPOSES))
