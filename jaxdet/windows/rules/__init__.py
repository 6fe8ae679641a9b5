"""Rules that plan how each family of primitives is computed for all windows at once.

A rule is a function `plan_*(node, context)`. It derives the value numbers of the node's outputs from those of its
inputs, and returns a `Step` that computes each unique output once, or `None` to defer to the fallback rule.
`dispatch.py` lists the rule of each primitive.
"""
