"""A Markov logic engine for one hidden predicate whose last argument takes exactly one value.

Rules are parsed (`syntax`), compiled against a schema (`program`), and grounded by sparse joins (`grounding`) into a
pairwise Markov network (`network`), which `inference` and `learning` operate on. An *unknown* is one random variable of
that network: the hidden predicate with all arguments but the last bound. A *world* assigns a value to every unknown.
"""
