"""Running a norm and the steps around it as one kernel, in the `forward` of any parent.

`follow` traces each norm's output through the parent's code, and returns what it meets as data. `emit` makes a
copy of that code in which the norm waits for those steps, and `run` decides on every call whether it still may.
`steps` is the table that all three read. docs/architecture.md has an example.
"""
